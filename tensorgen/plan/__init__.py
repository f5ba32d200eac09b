"""Planning: what follows from the samples and the settings before any batch is made, and the tasks for workers."""
