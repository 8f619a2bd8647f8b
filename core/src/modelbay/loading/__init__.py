"""One step from a name and options to a model that an engine can run: `model.load_model`."""
