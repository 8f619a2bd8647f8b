"""`modelbay batch`: `lines` reads requests, `answering` runs them, `results` keeps replies."""
