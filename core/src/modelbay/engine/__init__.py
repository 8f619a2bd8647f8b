"""Requests to tokens: the OpenAI-shaped API, the scheduler, sampling and stopping."""
