"""One model on several workers, which Ray places, starts and watches.

The process that asks for the model is the driver. It keeps the scheduler, the tokenizer and the
embedding, and has the packed weights on its disk. Only `connection` and what it serves import Ray.
"""
