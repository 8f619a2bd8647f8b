"""JSON schemas: rewriting them for a grammar, and validating what the grammar cannot enforce."""
