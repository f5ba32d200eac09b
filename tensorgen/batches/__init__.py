"""Making batches: the job that workers run, and the parent's side of it."""
