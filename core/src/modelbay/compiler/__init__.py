"""Compiles a plugin's model to a library: traces it, lowers it to kernels, and builds with TVM.

This package runs in a child process (`modelbay.compiler.server`); nothing else imports it.
"""
