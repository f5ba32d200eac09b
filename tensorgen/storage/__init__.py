"""Files as bytes: listing them, telling their versions, and reading ranges of them. It knows nothing of HDF5."""
