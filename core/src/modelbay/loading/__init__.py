"""Loads a model for an engine, in this process or on workers. Start at `model.load_model`."""
