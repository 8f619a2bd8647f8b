"""One reply's tokens: sampling, grammars and stopping."""
