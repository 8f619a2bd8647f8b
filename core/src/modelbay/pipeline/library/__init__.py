"""A model's compiled code: in the cache, or as a file that must fit its weights."""
