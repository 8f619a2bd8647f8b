"""Kernel generators: Python functions that emit TVM IR, with a package for CPUs and one for GPUs.

Lowering reaches them through `choice.py`. They share these terms:

    row       one token's activations
    group     32 consecutive inputs of a row or a matrix
    panel     32 outputs of a packed matrix; see `quantization/panels.py`
    column    in a matmul, one panel, or the gate's and the value's (its two *sides*)
    section   the panels of a matrix that share one weight format
    record    one group of a panel's weights, or of a row's activations
    form      the layout of activations between kernels; see `forms.Form`
    word      32 bits
    slot      in attention, a token's place in a page; in a scan, the storage for one sequence's
              recurrent state; in a mixture of experts, one token's use of one expert
"""
