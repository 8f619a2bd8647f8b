"""One model over several workers, on Ray."""
