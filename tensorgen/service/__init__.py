"""Serving batches to other machines. docs/internals/protocol.md says what passes between them."""
