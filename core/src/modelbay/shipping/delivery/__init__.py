"""Converting many models and publishing each to a folder or a repository on the hub."""
