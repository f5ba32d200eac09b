"""The contract for undoing one HDF5 filter."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.util.arrays import Bytes


class Filter(NamedTuple):
    """One step of a dataset's filter pipeline, as the file records it."""

    id: int
    #: What HDF5 calls its `cd_values`.
    parameters: tuple[int, ...] = ()


class Codec(ABC):
    """The decoder of one HDF5 filter. To add one, subclass this and list it in `registry.CODECS`.

    One object serves all datasets and threads, so it keeps no state.
    """

    #: Whether the filter compresses, so that the size of its input does not follow from that of its output.
    compresses: bool
    #: For one that does not, how many bytes it adds to a chunk.
    added_bytes = 0

    def is_available(self) -> bool:
        """Whether the library that it needs is installed. If not, h5py reads the dataset."""
        return True

    def supports(self, parameters: tuple[int, ...]) -> bool:
        """Whether it can undo the filter with these parameters. If not, h5py reads the dataset."""
        return True

    @abstractmethod
    def decode(self, source: Bytes, parameters: tuple[int, ...], target: memoryview) -> Bytes:
        """Undo the filter into `target`, which has room for a sound chunk, and give the decoded bytes.

        The result is `target` itself if that was filled, or else the part of it that was. A codec whose library
        cannot write into a given buffer, or which only drops some bytes, may give other memory and so save a copy.
        `source` may be damaged in any way, for which the codec raises `damaged_chunk`.
        """


def damaged_chunk(how: str) -> ReadError:
    return ReadError(Cause(FaultKind.DAMAGED, f"a chunk is damaged: {how}"))
