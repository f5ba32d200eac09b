"""The numbered samples of some files."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from tensorgen.errors import ConfigError, Fault
from tensorgen.hdf5.index import Index, Integers, starts_of
from tensorgen.hdf5.source import Source
from tensorgen.samples.agreement import make_source
from tensorgen.samples.layout import axis_lengths
from tensorgen.samples.request import Request
from tensorgen.sizes import GiB, format_size

MOST_SAMPLES = 1 << 40
MOST_SAMPLE_BYTES = 64 * GiB


@dataclass(frozen=True)
class SampleSet:
    """Samples are numbered in file order: shard i has those from `starts[i]` up to `starts[i + 1]`."""

    index: Index
    request: Request
    whole_file: bool
    sources: tuple[Source, ...]
    starts: Integers
    #: For each shard, its part of a sample's id, and its path below the folder of all the files.
    names: list[str]
    relative: list[str]
    #: The files that were left out, by their paths below that folder.
    left_out: dict[str, Fault]

    @classmethod
    def of(
        cls,
        index: Index,
        request: Request,
        whole_file: bool,
        names: list[str],
        relative: list[str],
        left_out: dict[str, Fault],
    ) -> SampleSet:
        rows = np.ones(len(index), np.int64) if whole_file else axis_lengths(index, 0)[0]
        if (count := sum(rows.tolist())) > MOST_SAMPLES:
            raise ConfigError(f"The files declare {count:,} samples, and the limit is {MOST_SAMPLES:,}.")
        sources = tuple(make_source(index, name, whole_file) for name in request.names)
        for source in sources:
            if source.row_bytes > MOST_SAMPLE_BYTES:
                raise ConfigError(
                    f"One sample of {source.name!r} takes {format_size(source.row_bytes)}, "
                    f"and the limit is {format_size(MOST_SAMPLE_BYTES)}."
                )
        return cls(index, request, whole_file, sources, starts_of(rows), names, relative, left_out)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __str__(self) -> str:
        fields = ", ".join(self.fields[:6]) + (f" and {len(self.fields) - 6} more" if self.fields[6:] else "")
        files = f"{len(self.index):,} file{'s' * (len(self.index) > 1)}"
        return f"{len(self):,} samples in {files} (layout {self.layout!r}): {fields}"

    @property
    def layout(self) -> str:
        return "files" if self.whole_file else "rows"

    @property
    def fields(self) -> list[str]:
        return [f"{s.name} {'(varying shape)' if s.shape is None else s.shape} {s.dtype}" for s in self.sources]

    @property
    def ragged(self) -> bool:
        return any(source.shape is None for source in self.sources)

    def locate(self, samples: Integers) -> tuple[Integers, Integers]:
        """The shard and the row of each sample."""
        shards = self.starts.searchsorted(samples, "right")
        shards -= 1
        return shards, samples - self.starts[shards]

    def ids(self, samples: Integers) -> list[str]:
        shards, rows = (array.tolist() for array in self.locate(samples))
        if self.whole_file:
            return [self.names[shard] for shard in shards]
        return [f"{self.names[shard]}:{row}" for shard, row in zip(shards, rows, strict=True)]

    def fault(self, sample: int, dataset: str | None, cause: str) -> Fault:
        samples = np.array([sample])
        return Fault(self.index.paths[self.locate(samples)[0][0]], dataset, self.ids(samples)[0], cause)

    def without(self, relative: Collection[str], cause: str) -> SampleSet:
        """The same, with these files left out too."""
        keep = [shard for shard, path in enumerate(self.relative) if path not in relative]
        if len(keep) in (0, len(self.relative)):
            return self
        files = zip(self.relative, self.index.paths, strict=True)
        faults = {name: Fault(path, None, None, cause) for name, path in files if name in relative}
        names, paths = [self.names[shard] for shard in keep], [self.relative[shard] for shard in keep]
        return self.of(self.index.take(keep), self.request, self.whole_file, names, paths, self.left_out | faults)

    def for_workers(self) -> SampleSet:
        """Without what only the parent needs."""
        return replace(self, names=[], relative=[], left_out={})
