"""Which tokens of which jobs go through the model in each step, and on which KV pages."""
