"""`modelbay serve`: a front process that speaks HTTP, and one worker process for each model.

`worker`, `dispatcher`, `encoding` and `tokens` are the worker's. The other modules import no plugin
and no TVM.
"""
