"""Pipeline and tensor parallelism: one model on several workers, which Ray starts and watches.

The process that loads the model is the *driver*. It keeps the scheduler, the tokenizer and the
embedding, and has the packed weights on its disk. Ray is imported only by `connection.connect`, and
by the modules that are imported after that call.
"""
