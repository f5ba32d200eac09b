"""Undoing HDF5's filters without HDF5. It knows nothing of files, datasets or batches."""
