"""How a tensor is made from stored values: pure functions on arrays, with no I/O."""
