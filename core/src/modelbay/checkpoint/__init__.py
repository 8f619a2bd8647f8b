"""Reading a model's folder, from the disk or the hub. No code in such a folder ever runs."""
