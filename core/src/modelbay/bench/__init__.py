"""Measures a model's speed and memory, and this machine's limits."""
