"""Serving batches to other machines. docs/protocol.md says what passes between them."""
