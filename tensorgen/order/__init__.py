"""Which samples make each batch: pure functions of the settings, with no I/O."""
