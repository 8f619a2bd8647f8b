"""A model's compiled code: in the cache, or as a file that must be compatible with its weights."""
