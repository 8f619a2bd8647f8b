"""Kernel generators, one package for each kind of target."""
