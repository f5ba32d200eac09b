"""`tensorgen serve`: running a batch server until it is stopped."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from dataclasses import replace

from tensorgen.cli.command_input import CommandInput, with_reading_flags
from tensorgen.cli.exits import Terminated
from tensorgen.cli.recipes import stdout_to_stderr
from tensorgen.errors import ConfigError
from tensorgen.plan.chunking_warnings import warn_of_chunking
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.plan import make_plan
from tensorgen.service.address import checked_address, socket_path
from tensorgen.service.keys import server_key
from tensorgen.service.server import BatchServer
from tensorgen.settings import MAX_ERRORS, Settings
from tensorgen.util.sizes import GiB, format_size
from tensorgen.util.text import printable
from tensorgen_workers.resources import usable_memory


def run(options: argparse.Namespace) -> int:
    address = checked_address(options.bind, binding=True)
    if options.key is None and socket_path(address) is None:
        raise ConfigError("TCP is always encrypted, so it needs --key FILE. If that file is missing, it is made.")
    key = None if options.key is None else server_key(os.path.expanduser(options.key))
    memory = options.memory or usable_memory() // 2
    # SIGTERM and Ctrl-C are how a server is meant to end.
    with contextlib.suppress(Terminated, KeyboardInterrupt), contextlib.ExitStack() as stack:
        with stdout_to_stderr():
            job_spec = _job_spec(options)
            if job_spec.settings.cache_size > memory:
                raise ConfigError(f"The cache must fit in --memory, which is {format_size(memory)}.")
            warn_of_chunking(make_plan(job_spec.mixture, replace(job_spec.settings, shuffle=True)))
            server = stack.enter_context(contextlib.closing(BatchServer(job_spec, address, key, memory)))
        print(f"Serving at {server.address}", flush=True)
        print(f"tensorgen: {printable(str(job_spec.mixture))}", file=sys.stderr)
        server.run()
    return 0


def _job_spec(options: argparse.Namespace) -> JobSpec:
    """Return the samples to serve and their settings. Flags that are given override a recipe's settings."""
    with contextlib.closing(CommandInput(options, options.workers)) as command_input:
        if command_input.recipe_spec is None:
            settings = Settings(1, shuffle_buffer=GiB, max_errors=MAX_ERRORS)
            tolerant = options.on_error not in (None, "raise")
            mixture = command_input.samples(
                command_input.inputs, command_input.outputs, command_input.layout, tolerant=tolerant, ragged=False
            )
        elif options.on_error is not None:
            raise ConfigError("A recipe sets its own on_error, so leave out --on-error.")
        else:
            mixture, settings = command_input.recipe_spec.mixture, command_input.recipe_spec.settings
    settings = with_reading_flags(settings, options)
    names = ("shuffle_buffer", "cache_size", "on_error")
    overrides = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    return JobSpec(
        mixture,
        replace(settings, **overrides, num_workers=command_input.workers, drop_last=False, rank=0, world_size=1),
    )
