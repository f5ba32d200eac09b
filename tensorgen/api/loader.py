"""The loader: files in, batches out."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NoReturn, TypeVar

from tensorgen.api import lightning_progress
from tensorgen.api.loader_warnings import LoaderWarnings
from tensorgen.api.open_loader import open_local_source, open_remote_source, requested_workers, samples_spec
from tensorgen.api.samples import Samples
from tensorgen.api.stitching import AugmentedIds
from tensorgen.api.train_valid_test import loader_arguments, three_loaders, three_subsets
from tensorgen.devices.device import get_device, require_installed
from tensorgen.discovery.requested import Fields
from tensorgen.errors import ConfigError
from tensorgen.fields.field import Field
from tensorgen.order.order import Position
from tensorgen.pipeline.batch_source import BatchSource
from tensorgen.pipeline.epochs import EpochIterator, EpochTracker
from tensorgen.pipeline.full_pass import EvaluationPass
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.pipeline.stats import Stats
from tensorgen.plan import checkpoint
from tensorgen.plan.tasks import Mode
from tensorgen.samples.layouts import Layout
from tensorgen.service.client import ServerAddress
from tensorgen.settings import (
    DISK_CACHE_SIZE,
    MAX_ERRORS,
    ON_ERROR,
    RANK,
    SHUFFLE_BUFFER,
    WORLD_SIZE,
    CollateFn,
    OnError,
    Settings,
    Transform,
    whole_number,
)
from tensorgen.storage.paths import Path

Batch = tuple[Any, ...]
Self = TypeVar("Self", bound="Loader")

_INSIDE_A_DATA_LOADER = (
    "A Loader makes batches itself, so it cannot be a DataLoader's dataset. Use loader.to_torch() in place of the "
    "DataLoader, and return that from get_train_dataloader in a subclass of Trainer. Or give the DataLoader a Samples."
)


class BatchIndexError(ConfigError, IndexError):
    """The error for a batch number that is outside the epoch. It is an `IndexError` too."""


class Loader:
    """Batches of NumPy arrays from HDF5 files, made by worker processes.

    >>> with Loader("shards/*.h5", "x", "y", batch_size=4, seed=0) as loader:
    ...     for x, y in loader:
    ...         print(x.shape, y.shape)
    (4, 3) (4,)
    (2, 3) (2,)

    Args:
        paths: A file, a folder, a glob, a URL of any of those, a list, a `Samples`, or `connect(address, key_file)`.
        inputs: A dataset's path or a `Field`; a list, tuple or dict of them, nested to any depth; or a list of ml4h's
            TensorMaps. With none, datasets named like `x` and `y` are taken.
        outputs: The same, for the targets.
        layout: "rows" if each row of the datasets is a sample, "files" if each file is one, "auto", or a
            `Groups`, `Windows` or `Patches`.
        sample_weight: The same as `inputs`, for a third element of each batch.
        batch_size: Samples in a batch.
        drop_last: Whether to leave out a last batch that is not full.
        shuffle: Whether each epoch has a new random order.
        seed: Sets the order and the transforms' randomness. None draws one from NumPy's global generator.
        shuffle_buffer: The memory for shuffling where a chunk has many rows, in bytes or as text such as "512MiB".
        bucket_by: A field, usually `field.lengths()`. Each batch then has samples with similar values of it.
        rank: Which share of each epoch this process takes. "auto" finds it, and `world_size`, from the process group.
        world_size: How many processes share each epoch. In a process group, pass 1 to confirm that none do.
        transform: A function `(sample, rng)` that returns a sample. It runs in the workers.
        collate_fn: A function from a list of samples to a batch, in place of stacking. It runs in the workers.
        batch_transform: A function `(batch, rng)` that returns a batch. It runs in the workers, after the others.
        augment: Whether the fields' random `ops` and `augment` run. It must be given if a field has any.
        num_workers: Exactly that many processes; 0 for none; or "auto" for one for each core of this rank, up to 32.
        cache_size: Bytes of decoded samples to keep between epochs, shared by the workers.
        engine: None for local processes, or a `dask.distributed.Client`.
        on_error: What becomes of a sample that cannot be read: "raise", "skip" or "replace".
        max_errors: How many samples may fail in an epoch, as a count (int) or a fraction (float). None is no limit.
        timeout: Seconds that a worker may go without progress before it is replaced, or a server, a cluster or an
            object store before the loader gives up.
        read_size: The bytes that one read should fetch, as neighbouring rows that are then shuffled through the
            buffer. It shapes the order. None is 0 for local files, and 1 MiB for URLs.
        storage_options: For URLs: credentials, an endpoint or a region.
        disk_cache: A local folder in which the bytes that are fetched from URLs are kept, for later epochs and runs.
        disk_cache_size: The most bytes in that folder.
    """

    def __init__(
        self,
        paths: Path | Iterable[Path] | Samples | ServerAddress,
        inputs: Fields | None = None,
        outputs: Fields | None = None,
        *,
        layout: Layout = "auto",
        sample_weight: Fields | None = None,
        batch_size: int = 32,
        drop_last: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
        shuffle_buffer: int | str = SHUFFLE_BUFFER,
        bucket_by: str | Field | None = None,
        rank: int | Literal["auto"] = RANK,
        world_size: int = WORLD_SIZE,
        transform: Transform | None = None,
        collate_fn: CollateFn | None = None,
        batch_transform: Transform | None = None,
        augment: bool | None = None,
        num_workers: int | Literal["auto"] = "auto",
        cache_size: int | str = 0,
        engine: Any = None,
        on_error: OnError = ON_ERROR,
        max_errors: int | float | None = MAX_ERRORS,
        timeout: float = 300,
        read_size: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        disk_cache: Path | None = None,
        disk_cache_size: int | str = DISK_CACHE_SIZE,
    ) -> None:
        settings = Settings.checked(
            batch_size=batch_size,
            drop_last=drop_last,
            shuffle=shuffle,
            seed=seed,
            shuffle_buffer=shuffle_buffer,
            rank=rank,
            world_size=world_size,
            transform=transform,
            collate_fn=collate_fn,
            batch_transform=batch_transform,
            augment=augment,
            num_workers=num_workers,
            cache_size=cache_size,
            on_error=on_error,
            max_errors=max_errors,
            timeout=timeout,
            read_size=read_size,
            disk_cache=disk_cache,
            disk_cache_size=disk_cache_size,
        )
        self._seed_was_drawn = seed is None
        self._settings = settings
        self._warnings = LoaderWarnings(settings, rank, world_size)
        self._samples: Samples | None = None
        #: The datasets that `to_tf` has made for devices.
        self._tf_datasets: list[Any] = []
        self._batch_source: BatchSource
        if isinstance(paths, ServerAddress):
            server_arguments = {
                "inputs": inputs,
                "outputs": outputs,
                "sample_weight": sample_weight,
                "bucket_by": bucket_by,
                "engine": engine,
                "storage_options": storage_options,
                "layout": None if layout == "auto" else layout,
                "num_workers": requested_workers(num_workers),
                "shuffle_buffer": None if shuffle_buffer is SHUFFLE_BUFFER else shuffle_buffer,
            }
            self._batch_source = open_remote_source(
                paths,
                settings,
                server_arguments,
                on_error_given=on_error is not ON_ERROR,
                max_errors_given=max_errors is not MAX_ERRORS,
            )
        else:
            source = samples_spec(paths, inputs, outputs, layout, sample_weight, settings, storage_options)
            workers = requested_workers(num_workers)
            self._batch_source, self._samples = open_local_source(source, settings, engine, workers, bucket_by)
        self._tracker = EpochTracker(self._batch_source)
        self._finalizer = weakref.finalize(self, self._batch_source.close)
        self._warnings.check_process_group()

    @classmethod
    def train_valid_test(
        cls: type[Self],
        paths: Path | Iterable[Path] | Samples | Sequence[Samples],
        inputs: Fields | None = None,
        outputs: Fields | None = None,
        *,
        split: Sequence[Any] = (0.7, 0.2, 0.1),
        by: str | Field | Literal[False] | None = None,
        stratify: str | Field | None = None,
        balance: str | Field | None = None,
        steps: Sequence[int] | None = None,
        training: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> tuple[Self, Self, Self]:
        """Three loaders that share one budget of workers. Validation and test are unshuffled and unaugmented.

        >>> loaders = Loader.train_valid_test("shards/*.h5", split=[0.6, 0.2, 0.2], batch_size=1, num_workers=4)
        >>> [(len(loader), len(loader.worker_pids)) for loader in loaders]
        [(4, 2), (1, 1), (1, 1)]

        Args:
            paths: As for `Loader`, or the three `Samples` of a split that you have made.
            split: With `by` and `stratify`, as for `Samples.split`. The split does not depend on the loaders' `seed`.
            balance: A field whose classes come equally often in training.
            steps: Three numbers by which the workers are shared, if not each loader's batches in an epoch.
            training: Arguments for the training loader alone, such as a random `transform`.
            arguments: `id`, and any of `Loader`. `num_workers` and `cache_size` are shared by all three.
        """
        subsets = three_subsets(paths, inputs, outputs, arguments, split, by=by, stratify=stratify)
        if balance is not None:
            subsets[0] = subsets[0].balanced(balance)
        return three_loaders(cls, subsets, loader_arguments(subsets, steps, training or {}, arguments))

    def __len__(self) -> int:
        """Batches in an epoch, the same on every rank."""
        return len(self._tracker)

    def __iter__(self) -> Iterator[Batch]:
        """One epoch. Each iterator begins the next epoch at its first `next()`, also after a `break`."""
        self._batch_source.require_open()
        return (loaded.batch for loaded in self._epoch())

    def with_ids(self) -> Iterator[tuple[list[str], Batch]]:
        """One epoch of `(ids, batch)`, with the ids of the samples that the batch really holds.

        >>> ids, (x, y) = next(Loader("shards/*.h5", batch_size=4, shuffle=False).with_ids())
        >>> ids
        ['a:0', 'a:1', 'a:2', 'b:0']
        """
        self._batch_source.require_open()
        ids_type = AugmentedIds if self._settings.augment else list[str]
        return ((ids_type(loaded.ids or []), loaded.batch) for loaded in self._epoch(with_ids=True))

    def batch(self, i: int, epoch: int = 0) -> Batch:
        """Batch `i` of that epoch. The loader's position and statistics stay as they are."""
        position = Position(whole_number("epoch", epoch, 0), self._batch_number(i))
        batch: Batch = self._tracker.peek(position).batch
        return batch

    def arrays(self) -> tuple[list[str], Batch]:
        """The ids of all samples in the order of `Samples.ids`, and those samples as one batch, unaugmented.

        >>> ids, (x, y) = Loader("shards/*.h5", batch_size=4).arrays()
        >>> len(ids), x.shape
        (6, (6, 3))
        """
        return EvaluationPass(self._batch_source, Mode.EVAL, "Reading").arrays()

    def to_torch(self, device: Any = "auto", as_dict: bool = False) -> Any:
        """An iterable of epochs of PyTorch tensors, each batch copied to `device` during the step before it.

        With `as_dict`, a batch is one dict of the inputs' and outputs' keys, as Hugging Face's models take it.

        >>> [tuple(x.shape) for x, y in Loader("shards/*.h5", batch_size=4).to_torch("cpu")]
        [(4, 3), (2, 3)]
        """
        chosen = get_device("torch", device)
        from tensorgen.frameworks.to_torch import TorchBatches

        return TorchBatches(self, chosen, as_dict=as_dict)

    def to_jax(self, device: Any = "auto") -> Any:
        """An iterable of epochs of JAX arrays, as for `to_torch`. `device` may also be a `jax.sharding.Sharding`.

        >>> [x.shape for x, y in Loader("shards/*.h5", batch_size=4).to_jax("cpu")]
        [(4, 3), (2, 3)]
        """
        require_installed("jax")
        from tensorgen.frameworks.to_jax import JaxBatches

        return JaxBatches(self, device)

    def to_tf(self, device: Any = "auto") -> Any:
        """A `tf.data.Dataset`, with its signature and its length. Each pass over it is the next epoch.

        >>> len(Loader("shards/*.h5", batch_size=4).to_tf("cpu"))
        2
        """
        require_installed("tensorflow")
        from tensorgen.frameworks.to_tf import make_dataset

        return make_dataset(self, device)

    def set_epoch(self, n: int) -> None:
        """Make the next iteration epoch `n`."""
        epoch = whole_number("The epoch", n, 0)
        self._warnings.check_restart(self._tracker.cursor, epoch, is_resized=self._batch_source.resized is not None)
        self._tracker.start_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, ready for JSON.

        >>> loader = Loader("shards/*.h5", batch_size=4)
        >>> first = next(iter(loader))
        >>> resumed = Loader("shards/*.h5", batch_size=4)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> [len(x) for x, y in resumed]
        [2]
        """
        return self._state_at(*self._tracker.received())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a `state_dict`. A loader that was given no seed takes its seed.

        With another `world_size` or `batch_size`, the samples that are left of its epoch are divided anew.
        """
        self._batch_source.require_open()
        saved = checkpoint.parse(state)
        seed = whole_number("The state's seed", saved.settings.get("seed"), 0) if self._seed_was_drawn else None
        self._tracker.resume(saved, seed)
        if not saved.has_sizes(self._settings.batch_size, self._settings.world_size):
            lightning_progress.renumber(saved.position, self._tracker.cursor.start, len(self))

    @property
    def samples(self) -> Samples:
        """The `Samples` that it reads, with its `figures`. All ranks have the same. A served loader has none.

        >>> loader = Loader("shards/*.h5", Field("x", standardize=True), "y")
        >>> len(loader.samples), list(loader.samples.figures)
        (6, ['x'])
        """
        if self._samples is None:
            raise ConfigError(
                "A served loader has no Samples, since the files are the server's. Make them there, as the recipe "
                "does, and save their normalization statistics (samples.figures). For the ids, use with_ids()."
            )
        return self._samples

    @property
    def stats(self) -> Stats:
        """The `Stats` of the last finished epoch. After a resume, they cover the part that was read."""
        return self._tracker.stats

    @property
    def worker_pids(self) -> list[int]:
        """The process ids of the live workers."""
        return self._batch_source.pids

    def close(self) -> None:
        """Stop the workers and close every file. So do `with`, garbage collection and exit. Batches stay valid."""
        self._tracker.early_batch = None
        self._tf_datasets.clear()
        self._finalizer()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if not hasattr(self, "_batch_source"):
            return object.__repr__(self)
        return f"<{type(self).__name__} of {self._batch_source.batch_spec.description}>"

    def __getitems__(self, _: object) -> Any:
        """Refuse PyTorch's `DataLoader`, which calls this for each of its batches."""
        raise ConfigError(_INSIDE_A_DATA_LOADER)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} owns processes, so it cannot be pickled or copied. "
            "Make one in each process, and save its position with state_dict()."
        )

    def _begin(self) -> EpochIterator:
        """Start an iteration. The framework adapters call this too, and `TensorGenerator` overrides it."""
        self._warnings.check_process_group()  # The group may have been formed since the loader was made.
        self._warnings.check_start(self._tracker.cursor)
        return self._tracker.begin()

    def _epoch(self, *, with_ids: bool = False) -> Iterator[LoadedBatch]:
        """Yield the batches up to the end of an epoch. With `with_ids`, each has its ids."""
        iterator = self._begin()
        iterator.with_ids = with_ids
        yield iterator.next()
        while iterator.position.batch:
            yield iterator.next()

    def _batch_number(self, i: int) -> int:
        """Check a user's batch number, which counts from the end if it is negative."""
        try:
            number = operator.index(i)
        except TypeError:
            raise ConfigError(f"A batch's number must be a whole number, not {i!r}.") from None
        if not -len(self) <= number < len(self):
            raise BatchIndexError(f"There is no batch {number}: an epoch has {len(self):,}.")
        return number % len(self)

    def _state_at(self, position: Position, failed: int) -> dict[str, Any]:
        self._warnings.check_state(overlapping=self._tracker.overlaps.overlapping)
        return checkpoint.save(self._batch_source.describe(), position, failed, self._batch_source.resized)
