"""Seeding NumPy's global generator for each sample, at a tenth of what `numpy.random.seed` costs.

A kernel works out many samples' states at once, and each is then copied over the generator's own. NumPy gives the
address of that state but does not promise its layout, so the layout is checked first.
"""

from __future__ import annotations

import ctypes
import functools

import numpy as np

from tensorgen import kernels
from tensorgen.util.arrays import Array

# A Mersenne Twister's 624 words, and then the position of the next one to use.
_STATE_WORDS = 625
_STATE_BYTES = 4 * _STATE_WORDS
_STATES_AT_ONCE = 32


class NumpySeeder:
    """A quick equivalent of `numpy.random.seed(keys[row])`, for rows of four 32-bit words that are taken in order."""

    def __init__(self, keys: Array) -> None:
        self._keys = keys
        self._rows = range(0)
        self._states = memoryview(b"")
        self._last_written = b""

    def seed(self, row: int) -> None:
        state = _state_of(np.random.mtrand.get_bit_generator())
        if state is None:
            np.random.seed(self._keys[row])
            return
        if row not in self._rows:
            self._rows = range(row, min(row + _STATES_AT_ONCE, len(self._keys)))
            states = np.empty((len(self._rows), _STATE_WORDS), np.uint32)
            kernels.twister_states(self._keys[row : self._rows.stop], states)
            self._states = states.data.cast("B")
        if (found := state.tobytes()) != self._last_written:
            # Normal values are drawn in pairs, and seeding drops one that is left over. Taking it changes no state.
            np.random.standard_normal()
            if state.tobytes() != found:
                np.random.standard_normal()
        start = (row - self._rows.start) * _STATE_BYTES
        state[:] = self._last_written = self._states[start : start + _STATE_BYTES].tobytes()


@functools.lru_cache(maxsize=1)  # This also keeps the generator, and so its memory, alive.
def _state_of(bit_generator: np.random.BitGenerator) -> memoryview | None:
    """The bytes of a generator's state, if it is a Mersenne Twister of the known layout and the kernels are quick."""
    if type(bit_generator) is not np.random.MT19937 or kernels.KIND != "compiled":
        return None
    state = memoryview((ctypes.c_char * _STATE_BYTES).from_address(bit_generator.ctypes.state_address)).cast("B")
    declared = bit_generator.state["state"]
    return state if state == np.append(declared["key"], declared["pos"]).astype(np.uint32).tobytes() else None
