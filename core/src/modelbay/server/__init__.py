"""`modelbay serve`: a front process that speaks HTTP, and a worker process for each model replica.

A request passes through `connections`, `access`, `gate` and `app`. `relay` then finds its model in
the `catalog`, and sends it over a `link` to one of that model's `replicas`, whose worker a
`supervisor` keeps running. `offers` lists the models in the cache, and `demand` loads and unloads
them.

`worker`, `dispatcher`, `apis`, `footprint` and `tokens` run in the worker. The other modules import
no plugin and no TVM.
"""
