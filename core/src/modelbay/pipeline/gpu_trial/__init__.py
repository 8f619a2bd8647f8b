"""Before a GPU runs a model, a few steps there must give what they give on the CPU.

The steps run the model's own library, cut down to one block of each kind and given random weights.
So the very kernels that will be used are tried, and the plugin need not ship anything for it.
"""
