"""The conventions that fields of work build on HDF5, such as sparse matrices, categories and packed numbers."""
