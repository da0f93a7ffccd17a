"""Each route parses, calls one function, and shapes the reply. Docstrings are for callers."""
