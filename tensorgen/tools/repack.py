"""The work of `tensorgen repack`: writing samples again, shuffled, as shards that are laid out for training."""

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
from tensorgen.faults import Fault, error_for, fault_to_json
from tensorgen.hdf5.repacked import FORMAT, IDS, OVERLAPPING, SAMPLES
from tensorgen.pipeline.full_pass import FullPass, full_pass_batch_size
from tensorgen.pipeline.local_source import LocalSequence
from tensorgen.pipeline.runner import PipelineRunner
from tensorgen.plan.plan import Traversal, make_plan
from tensorgen.plan.tasks import Mode
from tensorgen.samples.layouts import Patches
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.sample_set import SampleSet
from tensorgen.settings import OnError, Settings
from tensorgen.tools.baked_in import baked_in, with_figures_as_attributes
from tensorgen.tools.ragged import has_sequences, sample_bytes
from tensorgen.tools.read_costs import shuffle_facts
from tensorgen.tools.shard_writer import CopiedMetadata, ShardFormat, write_shard
from tensorgen.util.arrays import Array
from tensorgen.util.file_names import SUFFIXES
from tensorgen.util.sizes import format_size
from tensorgen_workers.resources import usable_cores

_MOST_ROWS_A_SHARD = 1 << 22
_MOST_GROUPS_A_SHARD = 10_000
_MAX_BATCH_SIZE = 4096
# Sequences are padded to the longest of their batch on their way here, so their batches are smaller.
_MAX_SEQUENCE_BATCH_SIZE = 128


class OutputError(TensorgenError):
    """The error for shards that cannot be written, as when the disk is full."""


@dataclass(frozen=True)
class RepackOptions:
    """The settings of one `tensorgen repack`, which the command takes from its flags."""

    #: The folder for the shards.
    output: str
    #: "none", "gzip", "lzf", or "auto" for gzip where the sources are compressed.
    compression: str
    #: About how large a shard is, before compression.
    shard_bytes: int
    shuffle_buffer: int
    seed: int
    workers: int
    on_error: OnError


def require_free(output: str) -> None:
    """Raise ConfigError if the output folder holds HDF5 files, since a loader would read them with the shards."""
    try:
        existing = [name for name in os.listdir(output) if name.lower().endswith(SUFFIXES) and not name.startswith(".")]
    except FileNotFoundError:
        return
    except OSError as error:
        raise ConfigError(f"{output} cannot hold the shards: {error.strerror}.") from None
    if existing:
        raise ConfigError(f"{output} already holds {min(existing)}, and nothing is overwritten. Choose another folder.")


def repack(mixture: Mixture, metadata: Sequence[CopiedMetadata], options: RepackOptions) -> dict[str, Any]:
    """Write the samples as shards, and return the report.

    Each field is written as a loader would give it, with no augmentation and no transform. `metadata` has an entry
    for each leaf. No shard appears in the output folder until all have been written and verified.
    """
    if mixture.is_draw:
        raise ConfigError(
            "The result of draw() has different samples in each epoch, so it cannot be repacked. Repack what it is "
            "drawn from."
        )
    if mixture.counts is not None:
        raise ConfigError("A mix repeats samples, so it cannot be repacked. Repack its sources.")
    (selection,) = mixture.components
    names = dataset_names(selection.sample_set)
    distinct_names = list(dict.fromkeys(names))
    distinct_leaves = [names.index(name) for name in distinct_names]
    sample_set = selection.sample_set.with_fields([selection.sample_set.fields[leaf] for leaf in distinct_leaves])
    to_write = Mixture((replace(selection, sample_set=sample_set),))
    compression = _auto_compression(sample_set) if options.compression == "auto" else options.compression
    faults = list(mixture.faults)
    with _temporary_folder(options.output) as folder, ThreadPoolExecutor(usable_cores()) as pool:
        filler = _ShardFiller(to_write, distinct_names, options)
        mark = f"{FORMAT}:{secrets.token_hex(8)}{OVERLAPPING if _may_overlap(sample_set) else ''}"
        shard_metadata = {
            name: with_figures_as_attributes(metadata[leaf], field)
            for name, leaf, field in zip(distinct_names, distinct_leaves, sample_set.fields, strict=True)
        }
        shard_format = ShardFormat(mark, compression, shard_metadata)
        if compression == "none":
            _require_space(filler.known_bytes, folder, options.output)
        drafts: list[str] = []
        with contextlib.closing(filler.shards(faults)) as shards:
            for datasets, ids in shards:
                drafts.append(os.path.join(folder, f"{len(drafts)}.partial"))
                write_shard(drafts[-1], datasets, ids, shard_format, pool)
        if not drafts:
            raise error_for(faults[-1], preface="No sample can be read. The last: ")
        paths = _publish(drafts, options.output)
    return {
        "shards": paths,
        "samples": filler.samples_read,
        "bytes": sum(map(os.path.getsize, paths)),
        "compression": compression,
        "layout": "groups" if filler.needs_groups else "rows",
        "datasets": {name: str(spec) for name, spec in zip(distinct_names, to_write.specs, strict=True)},
        "names": names,
        "mixing": filler.mixing,
        "left_out": [fault_to_json(fault) for fault in faults],
        **baked_in(dict(zip(distinct_names, sample_set.fields, strict=True)), sample_set.sample_index.shards.paths),
    }


def _may_overlap(sample_set: SampleSet) -> bool:
    """Whether the samples are windows or patches, or were before an earlier repack."""
    sample_index = sample_set.sample_index
    if sample_index.locator.windows or isinstance(sample_index.locator.layout, Patches):
        return True
    keeps_ids = sample_index.repacked_ids is not None and sample_index.given_ids is None
    return keeps_ids and sample_index.repacked_ids.are_of_windows_or_patches  # type: ignore[union-attr]


def dataset_names(sample_set: SampleSet) -> list[str]:
    """Return the path that each leaf gets in the shards. Leaves that have the same values share one.

    A field that is named after the one dataset or column that it reads keeps that path. Any other is named after its
    key in the batch, with a number added if that name is taken.
    """
    name_by_identity: dict[Any, str] = {}
    names = []
    for key, field in zip(sample_set.names, sample_set.fields, strict=True):
        identity = field.source_refs if field.is_as_stored else (field.source_refs, id(field.processing))
        if identity not in name_by_identity:
            source = sample_set.source_of(field)
            is_column = bool(source.input_ids) and not field.stacked
            is_a_path = is_column or [dataset.key.path for dataset in source.datasets] == [field.name]
            flat_key = key.replace("/", "_").lstrip("@.") or "data"
            candidates = [flat_key, *(f"{flat_key}_{number}" for number in range(2, len(name_by_identity) + 3))]
            if is_a_path and field.processing.delivers == "values" and not field.name.startswith("."):
                candidates.insert(0, field.name)
            taken = [*name_by_identity.values(), IDS]
            name_by_identity[identity] = next(
                name for name in candidates if not any(_paths_clash(name, other) for other in taken)
            )
        names.append(name_by_identity[identity])
    return names


def _paths_clash(first: str, second: str) -> bool:
    """Whether two datasets cannot be in one file, because their paths are equal or one lies below the other."""
    return f"{first}/".startswith(f"{second}/") or f"{second}/".startswith(f"{first}/")


def _require_space(needed_bytes: int, folder: str, output: str) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if needed_bytes > free_bytes:
        raise OutputError(
            f"The shards would take {format_size(needed_bytes)}, and {output} has {format_size(free_bytes)} free."
        )


def _auto_compression(sample_set: SampleSet) -> str:
    """Choose gzip if the source with the largest samples is stored with filters, and no compression otherwise."""
    largest = max(
        (sample_set.sources[number] for number in sample_set.used_sources), key=lambda source: source.sample_bytes
    )
    filtered = any(dataset_format.filters for dataset in largest.datasets for dataset_format in dataset.index.formats)
    return "gzip" if filtered else "none"


def _is_sequence(mixture: Mixture, leaf: int) -> bool:
    """Whether a leaf is stored as variable-length rows of numbers, and can be written that way again."""
    shape, dtype = mixture.specs[leaf]
    return shape == (None,) and dtype is not None and dtype.kind in "iuf" and has_sequences(mixture, leaf)


def _with_lengths(mixture: Mixture, leaves: list[int]) -> Mixture:
    """Return the samples with these leaves padded and their lengths as further leaves, so that they can be batched."""
    (selection,) = mixture.components
    fields = [
        field.with_processing(shape=field.fitted_shape) if leaf in leaves else field
        for leaf, field in enumerate(mixture.fields)
    ]
    lengths = [fields[leaf].with_processing(delivers="lengths") for leaf in leaves]
    return Mixture((replace(selection, sample_set=selection.sample_set.with_fields([*fields, *lengths])),))


class _ShardFiller:
    """The reader of `repack`, which loads the samples in a shuffled order and collects them a shard at a time.

    It runs in the command's own process. A shard has a row for each sample, unless the samples differ in shape in a way
    that variable-length rows cannot hold. It then has a group for each.
    """

    def __init__(self, mixture: Mixture, names: list[str], options: RepackOptions) -> None:
        #: How many samples were read, and how well their order is mixed. Both are final once `shards` has ended.
        self.samples_read = 0
        self.mixing = 1.0
        ragged_leaves = [leaf for leaf, spec in enumerate(mixture.specs) if spec.whole_shape is None]
        #: Whether the samples need a group each.
        self.needs_groups = not all(_is_sequence(mixture, leaf) for leaf in ragged_leaves)
        sample_size = sample_bytes(mixture)
        #: The size of all the samples, or 0 if it cannot be known without reading them.
        self.known_bytes = sample_size * len(mixture) if all(spec.fixed for spec in mixture.specs) else 0
        self._names = names
        self._sequence_leaves = [] if self.needs_groups else ragged_leaves
        self._mixture = _with_lengths(mixture, self._sequence_leaves)
        self._options = options
        most_rows = min(max(options.shard_bytes // sample_size, 1), _MOST_ROWS_A_SHARD)
        shard_count = -(-len(mixture) // most_rows)
        self._rows_a_shard = -(-len(mixture) // shard_count)
        if self.needs_groups:
            max_batch_size = 1
        elif ragged_leaves:
            max_batch_size = _MAX_SEQUENCE_BATCH_SIZE
        else:
            max_batch_size = _MAX_BATCH_SIZE
        self._batch_size = full_pass_batch_size(sample_size, max_batch_size)

    def shards(self, faults: list[Fault]) -> Any:
        """Return a generator of each shard's datasets and ids, as `write_shard` takes them. It adds to `faults`."""
        return self._as_groups(faults) if self.needs_groups else self._as_rows(faults)

    def _batches(self, faults: list[Fault]) -> Iterator[tuple[list[str], tuple[Array, ...]]]:
        """Yield the ids and the leaves of each batch, and at the end add the samples that failed to `faults`."""
        options = self._options
        mixture = self._mixture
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
        self.samples_read = full_pass.delivered

    def _unpadded(self, batch: tuple[Array, ...]) -> tuple[Array, ...]:
        """Undo `_with_lengths`: each padded leaf becomes an object array of rows that have their own lengths."""
        leaves = list(batch[: len(self._names)])
        for leaf, lengths in zip(self._sequence_leaves, batch[len(self._names) :], strict=True):
            rows = (row[:length].copy() for row, length in zip(batch[leaf], lengths.tolist(), strict=True))
            leaves[leaf] = np.fromiter(rows, object, len(lengths))
        return tuple(leaves)

    def _as_rows(self, faults: list[Fault]) -> Iterator[tuple[dict[str, Array], Array]]:
        """Yield shards with a row for each sample. They share their arrays, so each is valid only until the next."""
        columns: list[Any] = []
        id_arrays: list[Array] = []
        filled = 0

        def filled_shard() -> tuple[dict[str, Array], Array]:
            datasets = {}
            for leaf, (name, column) in enumerate(zip(self._names, columns, strict=True)):
                is_text = column.dtype.hasobject and leaf not in self._sequence_leaves
                datasets[name] = column[:filled].astype(str) if is_text else column[:filled]
            return datasets, np.concatenate(id_arrays)

        for ids, leaves in self._batches(faults):
            # Text is collected as objects, since a later batch may have longer strings.
            dtypes = [np.dtype(object) if leaf.dtype.kind == "U" else leaf.dtype for leaf in leaves]
            if not columns:
                columns = [
                    np.empty((self._rows_a_shard, *leaf.shape[1:]), dtype)
                    for leaf, dtype in zip(leaves, dtypes, strict=True)
                ]
            for name, column, dtype in zip(self._names, columns, dtypes, strict=True):
                if dtype != column.dtype:
                    raise DataError(
                        f"{name!r} is {column.dtype} in one batch and {dtype} in another. Give its Field a dtype."
                    )
            start = 0
            while start < len(ids):
                count = min(len(ids) - start, self._rows_a_shard - filled)
                for column, leaf in zip(columns, leaves, strict=True):
                    column[filled : filled + count] = leaf[start : start + count]
                encoded_ids = [sample_id.encode(errors="backslashreplace") for sample_id in ids[start : start + count]]
                id_arrays.append(np.array(encoded_ids))
                start += count
                filled += count
                if filled == self._rows_a_shard:
                    yield filled_shard()
                    id_arrays = []
                    filled = 0
        if filled:
            yield filled_shard()

    def _as_groups(self, faults: list[Fault]) -> Iterator[tuple[dict[str, Array], None]]:
        """Yield shards with a group for each sample, which is named after its id."""
        datasets: dict[str, Array] = {}
        size = 0
        for (sample_id,), leaves in self._batches(faults):
            group = f"{SAMPLES}/{sample_id.replace('/', '∕')}"  # noqa: RUF001  (a name cannot hold a real slash)
            datasets |= {f"{group}/{name}": leaf[0, ...].copy() for name, leaf in zip(self._names, leaves, strict=True)}
            size += sum(leaf.nbytes for leaf in leaves)
            if size >= self._options.shard_bytes or len(datasets) >= _MOST_GROUPS_A_SHARD * len(leaves):
                yield datasets, None
                datasets = {}
                size = 0
        if datasets:
            yield datasets, None


@contextlib.contextmanager
def _temporary_folder(output: str) -> Iterator[str]:
    """Make a hidden folder in `output`, for the shards until all are complete. It is removed afterwards.

    If a kill leaves it behind, a loader passes over it. An OSError within the block becomes an OutputError.
    """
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
    """Move the finished shards to their final names, all of them or none, and return their paths.

    Each name says how many shards there are, so that a set which lacks one shows it.
    """
    require_free(output)
    paths = [os.path.join(output, f"shard-{number:05}-of-{len(drafts):05}.h5") for number in range(len(drafts))]
    claimed = []
    try:
        for draft, path in zip(drafts, paths, strict=True):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL))  # The name is ours, so the rename overwrites nobody's.
            claimed.append(path)
            os.replace(draft, path)
    except BaseException:
        for path in claimed:
            os.unlink(path)
        raise
    return paths
