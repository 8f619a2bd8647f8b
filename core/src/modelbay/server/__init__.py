"""`modelbay serve`: a front process that speaks HTTP, and one worker process for each model.

Only `worker` and `tokens` run in the worker. The rest imports no plugin and no TVM.
"""
