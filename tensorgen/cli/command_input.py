"""From a command's arguments to samples."""

from __future__ import annotations

import argparse
import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tensorgen.api.build_samples import SamplesSpec, build_selection
from tensorgen.api.field_reader import FieldReader
from tensorgen.cli.recipes import recipe_in, run_recipe
from tensorgen.discovery.layout_inference import AmbiguousLayout
from tensorgen.errors import ConfigError, DataError, message_of
from tensorgen.fields.field import Field
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.pipeline.runner import PipelineRunner
from tensorgen.plan.job_spec import JobSpec
from tensorgen.samples.layouts import Groups, Layout, parent_group
from tensorgen.samples.mixture import Mixture
from tensorgen.settings import Settings, worker_count
from tensorgen.storage.paths import find_files
from tensorgen.tools.guess import GuessedSamples, guess_samples
from tensorgen.tools.inventory import EACH, Inventory, Name, WalkLimits, name_of, take_inventory


class CommandInput:
    """It holds workers for scanning until it is closed."""

    def __init__(self, options: argparse.Namespace, workers: int | None = None) -> None:
        self.workers = worker_count("auto") if workers is None else workers
        self.layout: Layout = options.layout if options.groups is None else Groups(options.groups)
        self.inputs: list[str] = options.inputs or []
        self.outputs: list[str] = options.outputs or []
        self._runner = PipelineRunner(Settings(1, num_workers=self.workers))
        self.recipe_spec: JobSpec | None = None
        if named := recipe_in(options.paths):
            if self.inputs or self.outputs or self.layout != "auto":
                raise ConfigError("A recipe sets its own inputs, outputs and layout.")
            self.recipe_spec = run_recipe(*named)
            self.files = list(
                dict.fromkeys(
                    p
                    for sample_set in self.recipe_spec.mixture.sample_sets
                    for p in sample_set.sample_index.id_names.file_set.files
                )
            )
        elif self.outputs and not self.inputs:
            raise ConfigError("--outputs needs --inputs.")
        else:
            self.files = find_files(options.paths)

    def close(self) -> None:
        self._runner.close()

    def inventory(self, *, thorough: bool = False) -> Inventory:
        """Of all that the files hold."""
        layout = (
            self.layout
            if self.recipe_spec is None
            else self.recipe_spec.mixture.sample_sets[0].sample_index.locator.layout
        )
        return self._inventory(WalkLimits(thorough, _forced(layout), flat=self.layout in ("rows", "files")))

    def inventory_of(self, mixture: Mixture) -> Inventory:
        """Of the datasets that these samples are read from, and the groups above them."""
        only = frozenset(dataset_paths(mixture).values())
        return self._inventory(WalkLimits(True, _forced(mixture.sample_sets[0].sample_index.locator.layout), only=only))

    def _inventory(self, limits: WalkLimits) -> Inventory:
        return self._runner.with_engine(lambda engine: take_inventory(engine, self.files, limits))

    def samples(
        self,
        inputs: Sequence[str | Field],
        outputs: Sequence[str],
        layout: Layout,
        files: list[str] | None = None,
        *,
        tolerant: bool,
        ragged: bool = True,
        all_labels: bool = False,
    ) -> Mixture:
        fields = _fields(inputs), _fields(outputs)
        described = SamplesSpec(files or self.files, *fields, None, layout, None, tolerant, ragged, all_labels)
        with FieldReader(self.workers, self._runner) as field_reader, _refusals_in_terms_of_flags():
            return Mixture((build_selection(described, field_reader),))

    def named(self, **how: Any) -> tuple[Mixture, GuessedSamples | None]:
        """The named fields, or those that a loader infers. If they are only found in groups, the choice says which."""
        try:
            return self.samples(self.inputs, self.outputs, self.layout, **how), None
        except ConfigError as refusal:
            try:
                guess = guess_samples(self.inventory(), self.layout, self.inputs)
            except (ConfigError, DataError):
                raise refusal from None
            if self.layout != "auto" or not isinstance(guess.layout, Groups):
                raise
        inputs, outputs = self.likeliest(guess)
        return self.samples(inputs, outputs, guess.layout, **how), guess

    def likeliest(self, guess: GuessedSamples) -> tuple[list[str], list[str]]:
        """The named inputs and outputs, or else the likeliest pair."""
        return (self.inputs, self.outputs) if self.inputs else (guess.pair[:1], guess.pair[1:])

    def settled(self, guess: GuessedSamples, *, daring: bool) -> GuessedSamples:
        """With the layout that a loader would infer. Where it would ask, `daring` takes rows for samples."""
        if guess.layout != "auto":
            return guess
        if any(guess.datasets[name].usual.shape == () for name in guess.pair) and len(guess.files) == 1:
            return replace(guess, layout="files")
        try:
            with quiet():
                mixture = self.samples(guess.pair, [], "auto", tolerant=True, all_labels=True)
        except AmbiguousLayout:
            if not daring:
                raise
            return replace(guess, layout="rows", guessed=True)
        return replace(guess, layout=mixture.sample_sets[0].sample_index.locator.layout)


def dataset_paths(mixture: Mixture) -> dict[ShardedDataset, Name]:
    """What an inventory calls each dataset, or the holder of each attribute, that lies in the samples' own files."""
    sample_set = mixture.sample_sets[0]
    if sample_set.sample_index.id_names.file_set.listed is not None:
        return {}
    parent = parent_group(sample_set.sample_index.locator.layout)
    top = () if parent is None else (*name_of(parent), EACH)
    datasets = [dataset for source in sample_set.sources for dataset in source.datasets]
    return {dataset: (*top, *name_of(dataset.key.path)) for dataset in datasets if not dataset.index_number}


def _forced(layout: Layout) -> frozenset[Name]:
    parent = parent_group(layout)
    return frozenset(() if parent is None else [name_of(parent)])


def _fields(names: Sequence[str | Field]) -> Any:
    return None if not names else names[0] if len(names) == 1 else list(names)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """For where a report says all that the warnings would."""
    logger = logging.getLogger("tensorgen")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def _refusals_in_terms_of_flags() -> Iterator[None]:
    try:
        yield
    except (ConfigError, DataError) as error:
        error.args = (message_of(error).with_flags,)
        raise
