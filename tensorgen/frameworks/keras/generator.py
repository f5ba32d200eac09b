"""The loader that Keras can train on."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from tensorgen.api.loader import Batch, Loader
from tensorgen.devices.device import warn_if_idle
from tensorgen.errors import ConfigError
from tensorgen.frameworks.keras import versions
from tensorgen.frameworks.keras.base import PyDataset, keras, refuse_automatic_sharding
from tensorgen.frameworks.keras.callback import PositionCallback
from tensorgen.frameworks.keras.calls import fit_arguments, keras_frame, keras_frames, warn_of_shuffled_validation
from tensorgen.frameworks.keras.passes import KerasPassTracker, is_end_of_step, is_signature_probe
from tensorgen.frameworks.keras.torch_tensors import for_caller
from tensorgen.frameworks.signature import SAMPLED_BATCHES, contrasting_batch, refuse_text, require_types
from tensorgen.order.order import Position
from tensorgen.pipeline.epochs import EpochIterator
from tensorgen.settings import whole_number

_OWN_WORKERS = "A TensorGenerator has workers of its own: pass it num_workers instead."


class _SerialPyDataset(PyDataset):  # type: ignore[misc]
    """A `PyDataset` on which Keras's own parallelism cannot be switched on.

    That would ask for batches out of turn, or from forks.
    """

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            # Keras 2 asks for attributes as it looks for a data adapter, and would then fail with no word of a cure.
            versions.refuse_keras_2(sys._getframe(1))
            return object.__getattribute__(self, name)

    @property
    def workers(self) -> int:
        return 1

    @workers.setter
    def workers(self, value: int) -> None:
        if value > 1:
            raise ConfigError(_OWN_WORKERS)

    @property
    def use_multiprocessing(self) -> bool:
        return False

    @use_multiprocessing.setter
    def use_multiprocessing(self, value: bool) -> None:
        if value:
            raise ConfigError(_OWN_WORKERS)


class TensorGenerator(Loader, _SerialPyDataset):
    """A `Loader` that is also a `keras.utils.PyDataset`, for `fit`, `evaluate` and `predict`.

    >>> history = model.fit(TensorGenerator("shards/*.h5", num_workers=2), epochs=2, verbose=0)

    It takes the arguments of `Loader`. `model.predict` returns rows in the order of the batches, so on a
    shuffled generator use `tensorgen.predict`.
    """

    if not TYPE_CHECKING:

        @functools.wraps(Loader.__init__, assigned=())
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            Loader.__init__(self, *args, **kwargs)
            _SerialPyDataset.__init__(self)
            self._passes = KerasPassTracker(self._tracker)
            # Asking JAX starts its back end, which the program may have yet to set up. It is asked at the first pass.
            if keras is not None and keras.backend.backend() != "jax":
                warn_if_idle(keras.backend.backend())

    _passes: KerasPassTracker
    #: The epoch that indexing reads outside a pass of Keras.
    _epoch_for_indexing = 0
    #: The contrasting batch, once TensorFlow has probed for it. Later batches must keep to its types.
    _second_probe: Batch | None = None

    @property
    def num_batches(self) -> int:
        """For Keras, which reads it as each pass starts. Use `len()` instead."""
        self._on_length_read(self)
        # TensorFlow takes its shapes from the first two batches, or from one if there is no second.
        return max(len(self), 2) if self._is_asked_for_signature() else len(self)

    def __len__(self) -> int:
        # The first releases of Keras 3 read this, and not `num_batches`.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("keras.") and versions.is_old():
            self._check_call(self)
        return super().__len__()

    # Unlike a `Loader`, it has items, which a `DataLoader` may take one by one.
    __getitems__ = None  # type: ignore[assignment]

    def __getitem__(self, index: int) -> Batch:
        """Within a pass of Keras, the next batch. Otherwise batch `index` of the epoch last set, or of epoch 0."""
        if index == 1 and self._is_asked_for_signature():
            return self._contrasting_batch()
        batch = self._batch_in_pass(self._batch_number(index), endless=False)
        if batch is None:
            batch = self.batch(index, self._epoch_for_indexing)
        return cast("Batch", for_caller(batch, sys._getframe(1)))

    def on_epoch_begin(self) -> None:
        self._passes.epoch_begins()

    def on_epoch_end(self) -> None:
        self._passes.epoch_ends()
        self._batch_source.drain()

    def repeat(self) -> Repeated:
        """One epoch after another without end, for any `steps_per_epoch`.

        >>> train = TensorGenerator("shards/*.h5", batch_size=4)
        >>> history = model.fit(train.repeat(), steps_per_epoch=5, epochs=2, shuffle=False, verbose=0)
        """
        return Repeated(self)

    def callback(self) -> PositionCallback:
        """A Keras callback that keeps this generator in step with `fit`.

        It follows `initial_epoch` and `BackupAndRestore`, lets `state_dict` be called at any step, and adds
        `data_wait_seconds` to each epoch's logs.

        >>> train = TensorGenerator("shards/*.h5", batch_size=4)
        >>> history = model.fit(train, initial_epoch=3, epochs=4, callbacks=[train.callback()], verbose=0)
        >>> train.stats.epoch
        3
        """
        return PositionCallback(self._tracker, self._passes)

    def set_epoch(self, n: int) -> None:
        super().set_epoch(n)
        self._passes.defer_to_cursor()
        self._epoch_for_indexing = n

    def state_dict(self) -> dict[str, Any]:
        cursor = self._tracker.cursor
        trained = self._passes.trained
        if trained is not None and not cursor.set_by_user:
            after_last_step, after_current_step = trained
            # At the end of a step that step is finished, whichever callback comes first.
            position = after_current_step if is_end_of_step() else after_last_step
            return self._state_at(position, self._tracker.failed_before(position))
        if self._passes.under_way and not cursor.set_by_user:
            raise ConfigError(
                "Keras fetches batches ahead of its steps, so in the middle of a pass the generator does not "
                "know how far training has come. Pass callbacks=[generator.callback()] to fit()."
            )
        return super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._passes.defer_to_cursor()

    def _begin(self) -> EpochIterator:
        self._passes.defer_to_cursor()
        return super()._begin()

    def _batch_in_pass(self, index: int, *, endless: bool) -> Batch | None:
        """The batch for an index within a pass of Keras, or None outside one."""
        batch: Batch | None = self._passes.batch_in_pass(index, endless=endless)
        if batch is not None and self._second_probe is not None:
            require_types(batch, self._second_probe)
        return batch

    def _on_length_read(self, dataset: TensorGenerator | Repeated) -> None:
        """Refuse what Keras cannot train on, and note that a pass over `dataset` may be starting."""
        if keras is not None and keras.backend.backend() == "jax":
            warn_if_idle("jax")
        refuse_automatic_sharding()
        self._warnings.check_process_group()
        refuse_text(self._batch_source.batch_spec)
        if keras is not None and any(keras_frames()):
            self._check_call(dataset)
        self._passes.on_length_read(endless=isinstance(dataset, Repeated))

    def _check_call(self, dataset: TensorGenerator | Repeated) -> None:
        """Refuse a call of Keras's that would get the wrong batches from `dataset`, and warn of one that might."""
        fit, endless = fit_arguments(), isinstance(dataset, Repeated)
        if versions.is_old():
            versions.refuse_on_old_keras(dataset, fit, endless=endless, epochs_differ=self._epochs_may_differ())
        elif missing := versions.missing_internals():
            self._warnings.once(
                f"Keras {keras.__version__} lacks {', '.join(missing)}, by which a TensorGenerator tells an epoch "
                "from the batches that Keras only inspects. Epochs may be skipped or repeated, and saved states may "
                f'be wrong. Upgrade tensorgen, or run pip install "keras=={versions.NEWEST_TESTED}.*".'
            )
        if keras_frame("predict") is not None and self._is_bucketed:
            self._warnings.once(
                "model.predict gives its rows in the order of the batches, and with bucket_by that is not the order "
                "of the samples. tensorgen.predict(model, generator) gives each prediction with its id."
            )
        if fit.validation_data is dataset:
            warn_of_shuffled_validation(self, fit.validation_steps, endless=endless)

    @property
    def _is_bucketed(self) -> bool:
        return "bucket_by" in self._batch_source.describe()["data"]

    def _epochs_may_differ(self) -> bool:
        """Whether one epoch may have other batches than the next. A server's may, for all that its client knows."""
        settings = self._settings
        if self._samples is None or settings.shuffle or settings.augment or settings.on_error == "replace":
            return True
        return bool(self._batch_source.batch_spec.transformed or self._samples._mixture.counts)

    def _is_asked_for_signature(self) -> bool:
        """Whether TensorFlow is probing for shapes that may vary from batch to batch."""
        return not self._batch_source.batch_spec.fixed and is_signature_probe()

    def _contrasting_batch(self) -> Batch:
        if self._second_probe is None:
            first = Position(self._epoch_for_indexing, 0)
            batches = (self._tracker.peek(first.plus(i, len(self))).batch for i in range(SAMPLED_BATCHES))
            self._second_probe = contrasting_batch(batches, self._batch_source.batch_spec)
        return self._second_probe


class Repeated(_SerialPyDataset):
    """An endless view of a generator, with one epoch after another, which `TensorGenerator.repeat` returns."""

    def __init__(self, generator: TensorGenerator) -> None:
        super().__init__()
        self._generator = generator

    @property
    def num_batches(self) -> None:
        """None, which tells Keras that there is no end. Keras reads it as each pass starts."""
        self._generator._on_length_read(self)

    def __getitem__(self, index: int) -> Batch:
        generator = self._generator
        if index == 1 and generator._is_asked_for_signature():
            return generator._contrasting_batch()
        batch = generator._batch_in_pass(whole_number("The index", index, 0), endless=True)
        if batch is None:
            epochs, number = divmod(index, len(generator))
            batch = generator.batch(number, generator._epoch_for_indexing + epochs)
        return cast("Batch", for_caller(batch, sys._getframe(1)))

    def __iter__(self) -> Iterator[Batch]:
        while True:
            yield from self._generator

    def on_epoch_begin(self) -> None:
        self._generator.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._generator.on_epoch_end()
