"""Moved to `modelbay.system.child`."""

from modelbay.system.child import command, describe_exit, environment

__all__ = ["command", "describe_exit", "environment"]
