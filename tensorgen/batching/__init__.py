"""The worker's side of making batches: reading values, building fields, running users' code and collating."""
