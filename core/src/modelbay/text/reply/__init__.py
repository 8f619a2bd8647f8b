"""Parses a model's reply into thinking, text and tool calls, and infers the reply's format.

A "mark" here is a delimiter that the format prescribes, such as `<think>` or `</tool_call>`.
"""
