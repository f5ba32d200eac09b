"""Small helpers that know nothing of files, samples or batches."""
