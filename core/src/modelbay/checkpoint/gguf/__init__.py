"""llama.cpp's GGUF files, read as if they were checkpoints in transformers' format."""
