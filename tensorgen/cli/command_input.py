"""Turning the paths or the recipe that a command is given into samples."""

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
from tensorgen.settings import DISK_CACHE_SIZE, DiskCacheSettings, Settings, worker_count
from tensorgen.storage.paths import find_files
from tensorgen.tools import format_rules
from tensorgen.tools.field_calls import model_field
from tensorgen.tools.field_view import as_fields, meaning_in_words
from tensorgen.tools.file_formats import FileFormat
from tensorgen.tools.guess import GuessedSamples, guess_samples, with_matlab_rows
from tensorgen.tools.inventory import EACH, Inventory, Name, WalkLimits, name_of
from tensorgen.tools.inventory_job import take_inventory
from tensorgen.tools.proposals import Proposal
from tensorgen.util.urls import Access

# So many files are asked whether they follow a convention, before all of them are.
_FILES_TO_ASK = 8


class CommandInput:
    """The data that a command's arguments name: either files, with any fields and layout, or a recipe.

    Every command that reads data makes one, and asks it for an inventory of the files or for samples. It holds the
    workers that scan the files until it is closed.
    """

    def __init__(self, options: argparse.Namespace, workers: int | None = None) -> None:
        self.workers = worker_count("auto") if workers is None else workers
        self.layout: Layout = options.layout if options.groups is None else Groups(options.groups)
        self.inputs: list[str] = options.inputs or []
        self.outputs: list[str] = options.outputs or []
        self._runner = PipelineRunner(Settings(1, num_workers=self.workers))
        #: The samples and the settings of the recipe's loader, or None if the command was given files.
        self.recipe_spec: JobSpec | None = None
        if recipe := recipe_in(options.paths):
            if self.inputs or self.outputs or self.layout != "auto":
                raise ConfigError(
                    "A recipe sets its own inputs, outputs and layout, so leave out --inputs, --outputs, --layout and "
                    "--groups."
                )
            if options.storage_options:
                raise ConfigError("A recipe sets its own storage_options, so leave out --storage-options.")
            self.recipe_spec = run_recipe(*recipe)
            sample_sets = self.recipe_spec.mixture.sample_sets
            file_sets = [sample_set.sample_index.id_names.file_set for sample_set in sample_sets]
            self.files = list(dict.fromkeys(path for file_set in file_sets for path in file_set.files))
        elif self.outputs and not self.inputs:
            raise ConfigError("--outputs needs --inputs.")
        else:
            self.files = find_files(options.paths, Access.checked(dict(options.storage_options or ())))

    def close(self) -> None:
        self._runner.close()

    def inventory(self, *, thorough: bool = False) -> Inventory:
        """Take an inventory of all that the files hold. A `thorough` one looks at every child of a folded group."""
        layout = self.layout
        if self.recipe_spec is not None:
            layout = self.recipe_spec.mixture.sample_sets[0].sample_index.locator.layout
        return self._inventory(WalkLimits(thorough, _folded_groups(layout), flat=self.layout in ("rows", "files")))

    def inventory_of(self, mixture: Mixture) -> Inventory:
        """Take a thorough inventory of only the datasets that these samples are read from, and the groups above."""
        only = frozenset(dataset_paths(mixture).values())
        layout = mixture.sample_sets[0].sample_index.locator.layout
        return self._inventory(WalkLimits(thorough=True, always_folded=_folded_groups(layout), only=only))

    def follows_conventions(self) -> bool:
        """Whether the first few files have a format of their own, or datasets that stand for more than they store."""
        inventory = self._inventory(WalkLimits(always_folded=_folded_groups(self.layout)), _FILES_TO_ASK)
        return bool(inventory.formats) or any(map(meaning_in_words, as_fields(inventory).datasets.values()))

    def _inventory(self, limits: WalkLimits, most_files: int | None = None) -> Inventory:
        return self._runner.with_engine(lambda engine: take_inventory(engine, self.files[:most_files], limits))

    def samples(
        self,
        inputs: Sequence[str | Field],
        outputs: Sequence[str | Field],
        layout: Layout,
        files: list[str] | None = None,
        *,
        tolerant: bool,
        ragged: bool = True,
        all_outputs: bool = False,
    ) -> Mixture:
        """Scan `files`, or else all the command's files, and return the samples that have these fields.

        `tolerant`, `ragged` and `all_outputs` are as in `SamplesSpec`.
        """
        fields = _fields_argument(inputs), _fields_argument(outputs)
        spec = SamplesSpec(files or self.files, *fields, None, layout, None, tolerant, ragged, all_outputs)
        with FieldReader(self.workers, self._runner) as field_reader, _refusals_in_terms_of_flags():
            return Mixture((build_selection(spec, field_reader),))

    def proposed_samples(self, proposal: Proposal, **build_options: Any) -> Mixture:
        """Return the samples of a proposal."""
        inputs, outputs = ([call.as_argument() for call in calls] for calls in (proposal.inputs, proposal.outputs))
        return self.samples(inputs, outputs, proposal.layout, **build_options)

    def guess_for_named_fields(self) -> GuessedSamples | None:
        """Return a guess with a settled layout if any dataset that the flags name stands for more than it stores."""
        names = self.inputs + self.outputs
        if not self.follows_conventions():
            return None
        try:
            guess = guess_samples(self.inventory(), self.layout, names)
        except (ConfigError, DataError):
            return None
        summaries = [guess.datasets[name] for name in names if name in guess.datasets]
        has_meaning = any(meaning_in_words(summary) or summary.interpretation.meaning for summary in summaries)
        if not has_meaning and guess.file_format is not FileFormat.MATLAB:
            return None
        return self.with_layout_resolved(guess, may_guess=False)

    def named_samples(self, **build_options: Any) -> tuple[Mixture, GuessedSamples | None]:
        """Return the samples with the fields that the flags name, or with those that a loader infers.

        If that fails with no layout given, but the files seem to have a group for each sample, those groups are read.
        The guess is then returned too, and otherwise None.
        """
        try:
            return self.samples(self.inputs, self.outputs, self.layout, **build_options), None
        except ConfigError as refusal:
            try:
                guess = guess_samples(self.inventory(), self.layout, self.inputs)
            except (ConfigError, DataError):
                raise refusal from None
            if self.layout != "auto" or not isinstance(guess.layout, Groups):
                raise
        inputs, outputs = self.inputs_and_outputs(guess)
        return self.samples(inputs, outputs, guess.layout, **build_options), guess

    def inputs_and_outputs(self, guess: GuessedSamples) -> tuple[list[str], list[str]]:
        """Return the inputs and outputs that the flags name, or else the guess's likeliest pair."""
        return (self.inputs, self.outputs) if self.inputs else (guess.pair[:1], guess.pair[1:])

    def with_layout_resolved(self, guess: GuessedSamples, *, may_guess: bool) -> GuessedSamples:
        """Return the guess with the layout that a loader would infer in place of "auto".

        Where a loader would find the layout ambiguous, this raises as well, unless `may_guess` is set.
        """
        resolved = self._with_inferred_layout(guess, may_guess=may_guess) if guess.layout == "auto" else guess
        return with_matlab_rows(resolved, pair_is_named=bool(self.inputs))

    def _with_inferred_layout(self, guess: GuessedSamples, *, may_guess: bool) -> GuessedSamples:
        if guess.file_format is FileFormat.MATLAB and len(guess.files) == 1:
            return replace(guess, layout="rows", layout_is_guessed=True)
        if any(guess.datasets[name].usual.shape == () for name in guess.pair) and len(guess.files) == 1:
            return replace(guess, layout="files")
        try:
            with quiet():
                fields = [model_field(name, guess.datasets[name]).without("classes", "missing") for name in guess.pair]
                mixture = self.samples(
                    [call.as_argument() for call in fields], [], "auto", tolerant=True, all_outputs=True
                )
        except AmbiguousLayout:
            if not may_guess:
                raise
            pair = {name: guess.datasets[name] for name in guess.pair}
            is_one_image = format_rules.is_one_image(pair, len(guess.files))
            layout: Layout = "files" if is_one_image else "rows"
            return replace(guess, layout=layout, layout_is_guessed=True, layout_is_ambiguous=True)
        return replace(guess, layout=mixture.sample_sets[0].sample_index.locator.layout)


def with_reading_flags(settings: Settings, options: argparse.Namespace) -> Settings:
    """Return the settings with what `--read-size`, `--disk-cache` and `--disk-cache-size` change."""
    if options.read_size is not None:
        settings = replace(settings, read_size=options.read_size)
    if options.disk_cache is not None:
        size = options.disk_cache_size or DISK_CACHE_SIZE
        return replace(settings, disk_cache=DiskCacheSettings.checked(options.disk_cache, size))
    if options.disk_cache_size is not None:
        raise ConfigError("--disk-cache-size needs --disk-cache.")
    return settings


def dataset_paths(mixture: Mixture) -> dict[ShardedDataset, Name]:
    """Return the inventory's name for each dataset, or holder of an attribute, that lies in the samples' own files."""
    sample_set = mixture.sample_sets[0]
    if sample_set.sample_index.id_names.file_set.listed_groups is not None:
        return {}
    parent = parent_group(sample_set.sample_index.locator.layout)
    shard_name = () if parent is None else (*name_of(parent), EACH)
    datasets = [dataset for source in sample_set.sources for dataset in source.datasets]
    return {
        dataset: (*(() if dataset.key.or_at_root else shard_name), *name_of(dataset.key.path))
        for dataset in datasets
        if not dataset.index_number
    }


def _folded_groups(layout: Layout) -> frozenset[Name]:
    """Return the group whose children a layout takes as shards, if there is one, for an inventory to fold."""
    parent = parent_group(layout)
    return frozenset(() if parent is None else [name_of(parent)])


def _fields_argument(names: Sequence[str | Field]) -> Any:
    """Return fields as a user would pass them to a loader: None, one by itself, or a list."""
    if not names:
        return None
    return names[0] if len(names) == 1 else list(names)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence the library's warnings, for where a report says all that they would."""
    logger = logging.getLogger("tensorgen")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def _refusals_in_terms_of_flags() -> Iterator[None]:
    """Reword errors, so that their advice names the command's flags and not a loader's arguments."""
    try:
        yield
    except (ConfigError, DataError) as error:
        error.args = (message_of(error).with_flags,)
        raise
