"""Tool calls: offering tools in a prompt, forcing a well-formed call, and reading calls back."""
