"""Finding where the bytes of datasets lie, and reading them."""
