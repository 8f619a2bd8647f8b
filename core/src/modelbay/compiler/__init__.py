"""A plugin's model to a library: trace it, lower its operations to kernels, build with TVM.

This package runs in a child process (`modelbay.compiler.server`); nothing else imports it.
"""
