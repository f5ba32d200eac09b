"""From a command's arguments to samples."""

from __future__ import annotations

import argparse
import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tensorgen.batches.recipe import Recipe
from tensorgen.batches.runtime import Runtime
from tensorgen.cli.recipes import recipe_in, run_recipe
from tensorgen.datasets.building import Description, build
from tensorgen.datasets.workshop import Workshop
from tensorgen.errors import ConfigError, DataError
from tensorgen.samples.blend import Blend
from tensorgen.samples.layouts import Groups, Layout, parent_group
from tensorgen.samples.paths import find_files
from tensorgen.settings import Settings, worker_count
from tensorgen.tools.choice import Choice, choose, every_field
from tensorgen.tools.inventory import Inventory, take_inventory

# The fields of `check` and `repack` are chosen from so many files, spread over them all.
_FILES_TO_CHOOSE_FROM = 64


class Source:
    """It holds workers for scanning until it is closed."""

    def __init__(self, options: argparse.Namespace, workers: int | None = None) -> None:
        self.workers = worker_count("auto") if workers is None else workers
        self.layout: Layout = options.layout if options.groups is None else Groups(options.groups)
        self.inputs: list[str] = options.inputs or []
        self.outputs: list[str] = options.outputs or []
        self._runtime = Runtime(Settings(1, num_workers=self.workers))
        self.recipe: Recipe | None = None
        if named := recipe_in(options.paths):
            if self.inputs or self.outputs or self.layout != "auto":
                raise ConfigError("A recipe sets its own inputs, outputs and layout.")
            self.recipe = run_recipe(*named)
            self.files = list(
                dict.fromkeys(p for base in self.recipe.samples.bases for p in base.frame.naming.scope.files)
            )
        elif self.outputs and not self.inputs:
            raise ConfigError("--outputs needs --inputs.")
        else:
            self.files = find_files(options.paths)

    def close(self) -> None:
        self._runtime.close()

    def inventory(self, files: list[str] | None = None) -> Inventory:
        layout = self.layout if self.recipe is None else self.recipe.samples.bases[0].frame.numbering.layout
        return self._runtime.with_engine(
            lambda engine: take_inventory(engine, files or self.files, parent_group(layout))
        )

    def samples(
        self, inputs: Sequence[str], outputs: Sequence[str], layout: Layout, *, tolerant: bool, **more: Any
    ) -> Blend:
        described = Description(self.files, _fields(inputs), _fields(outputs), None, layout, None, tolerant, **more)
        with Workshop(self.workers, self._runtime) as workshop, _in_terms_of_flags():
            return Blend((build(described, workshop),))

    def likeliest(self, choice: Choice) -> Blend:
        """The named fields, or else the likeliest pair, in whichever layout they can be read in."""
        inputs, outputs = (self.inputs, self.outputs) if self.inputs else (choice.pair[:1], choice.pair[1:])
        with quiet():
            try:
                return self.samples(inputs, outputs, choice.layout, tolerant=True)
            except (ConfigError, DataError) as error:
                if choice.layout != "auto" or "--layout" not in str(error):
                    raise
                return self.samples(inputs, outputs, "files" if isinstance(error, DataError) else "rows", tolerant=True)

    def everything(self, *, tolerant: bool, **more: Any) -> tuple[Blend, Choice | None, Inventory | None]:
        """The named fields, or else every dataset that has something for each sample."""
        if self.recipe is not None:
            return self.recipe.samples, None, None
        if self.inputs:
            return self.samples(self.inputs, self.outputs, self.layout, tolerant=tolerant, **more), None, None
        inventory = self.inventory(self.files[:: -(-len(self.files) // _FILES_TO_CHOOSE_FROM)])
        choice = choose(inventory, self.layout)
        layout = choice.layout
        if layout == "auto":
            with quiet():
                layout = (
                    self.samples(choice.pair, [], layout, tolerant=True, all_labels=True)
                    .bases[0]
                    .frame.numbering.layout
                )
        names = every_field(choice, str(layout))
        return self.samples(names, [], layout, tolerant=tolerant, **more), choice, inventory


def _fields(names: Sequence[str]) -> Any:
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
def _in_terms_of_flags() -> Iterator[None]:
    try:
        yield
    except (ConfigError, DataError) as error:
        message = re.sub(r'layout="(\w+)"', r"--layout \1", str(error)).replace("layout=Groups(...)", "--groups GROUP")
        example = r"TensorGenerator\(paths, inputs=(.+?)(?:, outputs=(.+))?\)$"
        error.args = (
            re.sub(example, lambda m: f"--inputs {m[1]}" + f" --outputs {m[2]}" * bool(m[2]), message, flags=re.M),
        )
        raise
