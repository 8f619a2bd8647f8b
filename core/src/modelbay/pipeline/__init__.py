"""A name or a folder to a runnable model: fetch, compile, convert, and keep each in the cache."""
