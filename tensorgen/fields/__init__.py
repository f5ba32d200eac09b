"""Fields, and how their arrays are made from stored values: pure functions, with no I/O."""
