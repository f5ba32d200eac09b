"""Refusing to keep a number for each sample, where there are too many samples for that."""

from __future__ import annotations

from tensorgen.errors import ConfigError
from tensorgen.samples.selection import Selection
from tensorgen.util.sizes import format_size
from tensorgen_workers.resources import usable_memory

# While they are read and put in order, there are at least four arrays of 8 bytes a sample.
_BYTES_A_SAMPLE = 32


def require_memory_for_values(selection: Selection, argument: str) -> None:
    """Raise if the values of the field that was passed as `argument` cannot fit in memory."""
    needed, memory = len(selection) * _BYTES_A_SAMPLE, usable_memory()
    if needed > memory:
        raise ConfigError(
            f"{argument} needs a value for each of the {len(selection):,} samples that could be in an epoch. Reading "
            f"those takes over {format_size(needed)}, and there is {format_size(memory)} of memory. Give windows or "
            f"patches a larger stride, select fewer samples, or leave out {argument}."
        )
