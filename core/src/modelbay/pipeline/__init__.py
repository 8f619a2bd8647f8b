"""Turns a hub id or a folder into a runnable model: fetches, compiles, converts and caches it."""
