"""Checks that a loader's settings can make batches of its samples."""

from __future__ import annotations

from tensorgen.discovery.bind import ragged_fault
from tensorgen.discovery.schema import RAGGED_CURE
from tensorgen.errors import ConfigError
from tensorgen.faults import error_for
from tensorgen.samples.mixture import Mixture
from tensorgen.settings import Settings


def is_lenient(settings: Settings) -> bool:
    """Whether samples may differ in shape, because a function of the user's deals with that, or each is a batch."""
    return settings.transform is not None or settings.collate_fn is not None or settings.batch_size == 1


def require_batchable(mixture: Mixture, settings: Settings) -> None:
    """Raise if `augment` must be given, if ranks could disagree on the files, or if samples cannot be stacked."""
    for sample_set in mixture.sample_sets:
        if sample_set.augments and settings.augment is None:
            raise ConfigError(
                f"{sample_set.augments[0]!r} has augmentations, so say whether they run: "
                "pass augment=True for training, and augment=False for validation and test."
            )
        if settings.world_size > 1 and sample_set.sample_index.uncertain_fault is not None:
            preface = "With world_size > 1 no unreadable file is left out, since ranks could disagree: "
            raise error_for(sample_set.sample_index.uncertain_fault, preface=preface)
    if is_lenient(settings):
        return
    for component in mixture.components:
        if fault := ragged_fault(component.sample_set, component.shards_read):
            raise error_for(fault)
    for leaf, (field, spec) in enumerate(zip(mixture.fields, mixture.specs, strict=True)):
        shapes = {sample_set.fields[leaf].spec.whole_shape for sample_set in mixture.sample_sets} - {None}
        if len(shapes) > 1 and not field.to_longest:
            raise ConfigError(f"In the sources of the mix, {field.name!r} is {spec}. {RAGGED_CURE}.")
