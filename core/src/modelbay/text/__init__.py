"""Text to tokens and back: tokenizer formats, chat templates, and streams of text."""
