"""Writing samples again as shards that are laid out for training."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorgen.errors import ConfigError, DataError, TensorgenError
from tensorgen.faults import (
    Fault,
    error_for,
    fault_to_json,
)
from tensorgen.hdf5.repacked import FORMAT, IDS, SAMPLES
from tensorgen.pipeline.full_pass import FullPass, full_pass_batch_size
from tensorgen.pipeline.local_source import LocalSequence
from tensorgen.pipeline.runner import PipelineRunner
from tensorgen.plan.plan import Traversal, make_plan
from tensorgen.plan.tasks import Mode
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.sample_set import SampleSet
from tensorgen.settings import OnError, Settings
from tensorgen.storage.local_listing import SUFFIXES
from tensorgen.tools.ragged import has_sequences, sample_bytes
from tensorgen.tools.read_costs import shuffle_facts
from tensorgen.tools.shard_writer import CopiedMetadata, ShardFormat, write_shard
from tensorgen.util.arrays import Array
from tensorgen.util.sizes import format_size
from tensorgen_workers.resources import usable_cores

_MOST_BATCH, _MOST_ROWS, _MOST_GROUPS = 4096, 1 << 22, 10_000
# Sequences are padded to the longest of their batch on their way here.
_MOST_SEQUENCES = 128


class OutputError(TensorgenError):
    """The shards cannot be written."""


@dataclass(frozen=True)
class RepackOptions:
    output: str
    #: "none", "gzip", "lzf", or "auto" for gzip where the sources are compressed.
    compression: str
    shard_bytes: int
    shuffle_buffer: int
    seed: int
    workers: int
    on_error: OnError


def require_free(output: str) -> None:
    """Shards among other HDF5 files would be read with them."""
    try:
        found = [name for name in os.listdir(output) if name.lower().endswith(SUFFIXES) and not name.startswith(".")]
    except FileNotFoundError:
        return
    except OSError as error:
        raise ConfigError(f"{output} cannot hold the shards: {error.strerror}.") from None
    if found:
        raise ConfigError(f"{output} already holds {min(found)}, and nothing is overwritten. Choose another folder.")


def repack(mixture: Mixture, metadata: Sequence[CopiedMetadata], options: RepackOptions) -> dict[str, Any]:
    """Each field is written as it is made, with no augmentation and no transform, and with its `metadata`."""
    if mixture.counts is not None:
        raise ConfigError("A mix repeats samples, so it cannot be repacked. Repack its sources.")
    (selection,) = mixture.components
    names = dataset_names(selection.sample_set)
    leaves = [names.index(name) for name in dict.fromkeys(names)]
    flat = Mixture(
        (
            replace(
                selection,
                sample_set=selection.sample_set.with_fields([selection.sample_set.fields[leaf] for leaf in leaves]),
            ),
        )
    )
    compression = _compression(flat.sample_sets[0]) if options.compression == "auto" else options.compression
    faults = list(mixture.faults)
    with _temporary_folder(options.output) as folder, ThreadPoolExecutor(usable_cores()) as pool:
        reading = _ShardFiller(flat, list(dict.fromkeys(names)), options)
        shard_format = ShardFormat(
            f"{FORMAT}:{secrets.token_hex(8)}", compression, {names[n]: metadata[n] for n in leaves}
        )
        if compression == "none" and reading.known_bytes > (free := shutil.disk_usage(folder).free):
            needed = format_size(reading.known_bytes)
            raise OutputError(f"The shards would take {needed}, and {options.output} has {format_size(free)} free.")
        drafts: list[str] = []
        with contextlib.closing(reading.shards(faults)) as shards:
            for datasets, ids in shards:
                drafts.append(os.path.join(folder, f"{len(drafts)}.partial"))
                write_shard(drafts[-1], datasets, ids, shard_format, pool)
        if not drafts:
            raise error_for(faults[-1], preface="No sample can be read. The last: ")
        paths = _publish(drafts, options.output)
    return {
        "shards": paths,
        "samples": reading.done,
        "bytes": sum(map(os.path.getsize, paths)),
        "compression": compression,
        "layout": "groups" if reading.ragged else "rows",
        "datasets": {name: str(spec) for name, spec in zip(reading.names, flat.specs, strict=True)},
        "names": names,
        "mixing": reading.mixing,
        "left_out": [fault_to_json(fault) for fault in faults],
    }


def dataset_names(sample_set: SampleSet) -> list[str]:
    """For each leaf: its dataset's own path where that says which it is, or else its key. Equal leaves share one."""
    names: dict[Any, str] = {}
    leaves = []
    for key, field in zip(sample_set.names, sample_set.fields, strict=True):
        identity = field.source_refs if field.is_as_stored else (field.source_refs, id(field.processing))
        paths = [dataset.key.path for dataset in sample_set.source_of(field).datasets]
        own = paths == [field.name] and field.processing.gives == "values"
        flat = key.replace("/", "_").lstrip("@.") or "data"
        choices = (
            [field.name] * (own and field.name[0] != ".") + [flat] + [f"{flat}_{n}" for n in range(2, len(names) + 3)]
        )
        taken = [f"{name}/" for name in (*names.values(), IDS)]
        free = (n for n in choices if not any(t.startswith(f"{n}/") or f"{n}/".startswith(t) for t in taken))
        leaves.append(names.get(identity) or names.setdefault(identity, next(free)))
    return leaves


def _compression(sample_set: SampleSet) -> str:
    largest = max(
        (sample_set.sources[number] for number in sample_set.used_sources), key=lambda source: source.sample_bytes
    )
    filtered = any(each.filters for dataset in largest.datasets for each in dataset.index.formats)
    return "gzip" if filtered else "none"


def _is_sequence(mixture: Mixture, leaf: int) -> bool:
    """Whether it is stored as rows of numbers that vary in length, and can be so again."""
    shape, dtype = mixture.specs[leaf]
    return shape == (None,) and dtype is not None and dtype.kind in "iuf" and has_sequences(mixture, leaf)


def _with_lengths(mixture: Mixture, leaves: list[int]) -> Mixture:
    """Padded, and followed by their lengths, these leaves come many to a batch."""
    (selection,) = mixture.components
    fields = [each.with_processing(shape=each.fitted) if n in leaves else each for n, each in enumerate(mixture.fields)]
    lengths = [fields[leaf].with_processing(gives="lengths") for leaf in leaves]
    return Mixture((replace(selection, sample_set=selection.sample_set.with_fields([*fields, *lengths])),))


class _ShardFiller:
    """The samples in a shuffled order, a shard's worth at a time."""

    def __init__(self, mixture: Mixture, names: list[str], options: RepackOptions) -> None:
        self.names = names
        self.done = 0
        self.mixing = 1.0
        varying = [leaf for leaf, spec in enumerate(mixture.specs) if spec.whole_shape is None]
        #: Whether the samples need a group each.
        self.ragged = not all(_is_sequence(mixture, leaf) for leaf in varying)
        self._sequences = [] if self.ragged else varying
        self._mixture = _with_lengths(mixture, self._sequences)
        self._options = options
        size = sample_bytes(mixture)
        self.known_bytes = size * len(mixture) if all(spec.fixed for spec in mixture.specs) else 0
        shards = -(-len(mixture) // min(max(options.shard_bytes // size, 1), _MOST_ROWS))
        self._rows = -(-len(mixture) // shards)
        most = 1 if self.ragged else _MOST_SEQUENCES if varying else _MOST_BATCH
        self._batch_size = full_pass_batch_size(size, most)

    def shards(self, faults: list[Fault]) -> Any:
        return self._as_groups(faults) if self.ragged else self._as_rows(faults)

    def _batches(self, faults: list[Fault]) -> Iterator[tuple[list[str], tuple[Array, ...]]]:
        options, mixture = self._options, self._mixture
        settings = Settings(
            self._batch_size,
            shuffle=True,
            seed=options.seed,
            shuffle_buffer=options.shuffle_buffer,
            num_workers=options.workers,
            on_error=options.on_error,
        )
        plan = make_plan(mixture, settings)
        self.mixing = shuffle_facts(plan)["mixing"]
        with contextlib.closing(PipelineRunner(settings)) as runner, FullPass("Repacking", len(mixture)) as full_pass:
            runner.use_plan(plan)
            # In the shuffled order, but not as for training, where one sample may stand in for another.
            for loaded in full_pass.read(LocalSequence(runner, Traversal(plan.order, Mode.EVAL))):
                if len(loaded.samples):
                    yield mixture.ids(loaded.samples), self._unpadded(loaded.batch[0])
        faults += full_pass.failed
        self.done = full_pass.delivered

    def _unpadded(self, batch: tuple[Array, ...]) -> tuple[Array, ...]:
        leaves = list(batch[: len(self.names)])
        for leaf, lengths in zip(self._sequences, batch[len(self.names) :], strict=True):
            rows = (row[:length].copy() for row, length in zip(batch[leaf], lengths.tolist(), strict=True))
            leaves[leaf] = np.fromiter(rows, object, len(lengths))
        return tuple(leaves)

    def _as_rows(self, faults: list[Fault]) -> Iterator[tuple[dict[str, Array], Array]]:
        columns: list[Any] = []
        ids: list[Array] = []
        filled = 0

        def shard() -> tuple[dict[str, Array], Array]:
            arrays = [
                each[:filled].astype(str) if each.dtype.hasobject and leaf not in self._sequences else each[:filled]
                for leaf, each in enumerate(columns)
            ]
            return dict(zip(self.names, arrays, strict=True)), np.concatenate(ids)

        for names, leaves in self._batches(faults):
            types = [np.dtype(object) if leaf.dtype.kind == "U" else leaf.dtype for leaf in leaves]
            columns = columns or [
                np.empty((self._rows, *leaf.shape[1:]), t) for leaf, t in zip(leaves, types, strict=True)
            ]
            for name, column, dtype in zip(self.names, columns, types, strict=True):
                if dtype != column.dtype:
                    raise DataError(
                        f"{name!r} is {column.dtype} in one batch and {dtype} in another. Give its Field a dtype."
                    )
            low = 0
            while low < len(names):
                count = min(len(names) - low, self._rows - filled)
                for column, leaf in zip(columns, leaves, strict=True):
                    column[filled : filled + count] = leaf[low : low + count]
                ids.append(np.array([name.encode(errors="backslashreplace") for name in names[low : low + count]]))
                low, filled = low + count, filled + count
                if filled == self._rows:
                    yield shard()
                    ids, filled = [], 0
        if filled:
            yield shard()

    def _as_groups(self, faults: list[Fault]) -> Iterator[tuple[dict[str, Array], None]]:
        datasets: dict[str, Array] = {}
        size = 0
        for (name,), leaves in self._batches(faults):
            group = f"{SAMPLES}/{name.replace('/', '∕')}"  # noqa: RUF001  (HDF5's names cannot hold a real slash)
            datasets |= {f"{group}/{key}": leaf[0, ...].copy() for key, leaf in zip(self.names, leaves, strict=True)}
            size += sum(leaf.nbytes for leaf in leaves)
            if size >= self._options.shard_bytes or len(datasets) >= _MOST_GROUPS * len(leaves):
                yield datasets, None
                datasets, size = {}, 0
        if datasets:
            yield datasets, None


@contextlib.contextmanager
def _temporary_folder(output: str) -> Iterator[str]:
    """A hidden folder for shards until all are whole. A loader passes over it, should a kill leave it behind."""
    require_free(output)
    existed = os.path.isdir(output)
    try:
        os.makedirs(output, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".repack-", dir=output) as folder:
            yield folder
    except OSError as error:
        raise OutputError(f"Writing to {output} failed: {error.strerror or error}. No shard was kept.") from None
    finally:
        with contextlib.suppress(OSError):
            if not existed:
                os.rmdir(output)  # It fails unless that is empty.


def _publish(drafts: list[str], output: str) -> list[str]:
    """Each name says how many there are, so that a set that lacks one shows it."""
    require_free(output)
    paths = [os.path.join(output, f"shard-{number:05}-of-{len(drafts):05}.h5") for number in range(len(drafts))]
    done = []
    try:
        for draft, path in zip(drafts, paths, strict=True):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL))  # The name is ours, so the rename overwrites nobody's.
            done.append(path)
            os.replace(draft, path)
    except BaseException:
        for path in done:
            os.unlink(path)
        raise
    return paths
