"""Models from the Hugging Face hub. They lie in the hub's own cache, which other tools share."""
