"""The work of `modelbay batch` and `modelbay embed`, which turn a file of inputs into results.

For `batch`, `lines` reads the requests, `answering` runs them, and `results` writes the replies.
`vectors` does all of `embed`. Both read their input through `line_file`.
"""
