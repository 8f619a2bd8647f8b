"""The OpenAI-style API: turns a request into jobs, and the jobs' updates into replies."""
