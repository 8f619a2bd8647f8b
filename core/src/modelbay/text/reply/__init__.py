"""How thinking, text and tool calls are marked in a reply: the format, and its parser."""
