"""The OpenAI-shaped calls: fields and messages to jobs, and their updates to replies."""
