"""The HTTP APIs, as a worker implements them.

OpenAI's chat, completions and embeddings are the engine's own. Responses, Messages and Ollama's API
each have a `*_request` module, which rewrites a request as one of those, and a module that renders
the reply.
"""
