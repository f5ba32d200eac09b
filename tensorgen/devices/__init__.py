"""Choosing a CPU or a GPU for a framework, and saying why there is no GPU."""
