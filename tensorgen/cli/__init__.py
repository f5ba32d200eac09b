"""The `tensorgen` command. Each subcommand is a module of that name, whose `run` returns the exit status."""
