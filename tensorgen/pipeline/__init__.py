"""The trainer's side of making batches: prefetching, the shuffle buffer, caches, epochs and statistics."""
