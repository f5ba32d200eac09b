"""The `tensorgen` command."""
