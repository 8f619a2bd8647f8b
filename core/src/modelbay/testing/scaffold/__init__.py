"""Writes a new plugin's distribution, for `modelbay plugin new`."""
