"""`modelbay serve`: a front process that speaks HTTP, and one worker process for each model.

A request passes `connections`, `access`, `gate` and `app`. `relay` then finds its model in the
`catalog`, and sends it over a `link` to one of that model's `replicas`. `demand` loads and unloads
the models that the cache `offers`.

`worker`, `dispatcher`, `apis`, `footprint` and `tokens` run in the worker. The other modules import
no plugin and no TVM.
"""
