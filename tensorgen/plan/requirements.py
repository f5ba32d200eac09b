"""Refusing samples that a loader's settings cannot make batches of."""

from __future__ import annotations

from tensorgen.discovery.bind import ragged_fault
from tensorgen.discovery.schema import RAGGED_CURE
from tensorgen.errors import ConfigError, error_for
from tensorgen.samples.mixture import Mixture
from tensorgen.settings import Settings


def is_lenient(settings: Settings) -> bool:
    """Whether samples may differ in shape."""
    return settings.transform is not None or settings.batch_size == 1


def require_fit(blend: Mixture, settings: Settings) -> None:
    for base in blend.bases:
        if base.augments and settings.augment is None:
            raise ConfigError(
                f"{base.augments[0]!r} has augmentations, so say whether they run: pass augment=True for training, "
                "and augment=False for validation and test."
            )
        if settings.world_size > 1 and base.frame.uncertain is not None:
            preface = "With world_size > 1 no unreadable file is left out, since ranks could disagree: "
            raise error_for(base.frame.uncertain, preface=preface)
    if is_lenient(settings):
        return
    for part in blend.parts:
        if fault := ragged_fault(part.base, part.shards):
            raise error_for(fault)
    for leaf, (tensor, form) in enumerate(zip(blend.tensors, blend.forms, strict=True)):
        shapes = {base.tensors[leaf].form.whole_shape for base in blend.bases} - {None}
        if len(shapes) > 1 and not tensor.to_longest:
            raise ConfigError(f"In the sources of the mix, {tensor.name!r} is {form}. {RAGGED_CURE}.")
