"""The checks behind `modelbay plugin check`."""
