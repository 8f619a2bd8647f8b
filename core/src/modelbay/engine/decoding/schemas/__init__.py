"""JSON schemas as people write them: what a grammar can hold of one, and a check for the rest."""
