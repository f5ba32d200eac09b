"""From a loader's first arguments to samples that its settings can make batches of."""

from __future__ import annotations

from typing import Any

from tensorgen.batches.runtime import Runtime
from tensorgen.datasets.building import Description, build
from tensorgen.datasets.figures import FigureSource
from tensorgen.datasets.samples import Samples
from tensorgen.datasets.workshop import Workshop
from tensorgen.errors import ConfigError, error_for
from tensorgen.samples.agreement import RAGGED_CURE
from tensorgen.samples.blend import Blend
from tensorgen.samples.layouts import Layout, check_layout
from tensorgen.samples.paths import find_files
from tensorgen.samples.request import Fields, check_fields
from tensorgen.samples.scanner import refuse_if_being_written
from tensorgen.settings import Settings


def describe(
    paths: Any,
    inputs: Fields | None,
    outputs: Fields | None,
    layout: Layout,
    weights: Fields | None,
    settings: Settings,
) -> Description | Samples:
    """Check all that can be checked before workers start."""
    if isinstance(paths, Samples):
        if inputs is not None or outputs is not None or weights is not None or layout != "auto":
            raise ConfigError("Samples already have their inputs, outputs, layout and sample_weight. Pass them there.")
        refuse_if_being_written(list({p: None for base in paths._blend.bases for i in base.indexes for p in i.paths}))
        return paths
    if isinstance(paths, list | tuple) and any(isinstance(each, Samples) for each in paths):
        raise ConfigError("A loader takes one Samples. To draw on several, pass Samples.mix([...]).")
    check_fields(inputs, outputs, weights)
    check_layout(layout)
    files = find_files(paths)
    refuse_if_being_written(files)
    return Description(
        files, inputs, outputs, weights, layout, None, settings.on_error != "raise", _is_lenient(settings)
    )


def admit(source: Description | Samples, settings: Settings, runtime: Runtime) -> Blend:
    """The loader's own workers do whatever scanning and reading that takes."""
    runtime.with_engine(lambda _: None)  # They start meanwhile.
    with Workshop(settings.num_workers, runtime) as workshop:
        blend = source._blend if isinstance(source, Samples) else Blend((build(source, workshop),))
        require_fit(blend, settings)
        return (source._figures if isinstance(source, Samples) else FigureSource()).applied(blend, workshop)


def _is_lenient(settings: Settings) -> bool:
    """Whether samples may differ in shape."""
    return settings.transform is not None or settings.batch_size == 1


def require_fit(blend: Blend, settings: Settings) -> None:
    for base in blend.bases:
        if base.augments and settings.augment is None:
            raise ConfigError(
                f"{base.augments[0]!r} has augmentations, so say whether they run: pass augment=True for training, "
                "and augment=False for validation and test."
            )
        if settings.world_size > 1 and base.frame.uncertain is not None:
            preface = "With world_size > 1 no unreadable file is left out, since ranks could disagree: "
            raise error_for(base.frame.uncertain, preface=preface)
    if _is_lenient(settings):
        return
    for part in blend.parts:
        if fault := part.base.ragged_fault(part.shards):
            raise error_for(fault)
    for leaf, (tensor, form) in enumerate(zip(blend.tensors, blend.forms, strict=True)):
        shapes = {base.tensors[leaf].form.whole_shape for base in blend.bases} - {None}
        if len(shapes) > 1 and not tensor.to_longest:
            raise ConfigError(f"In the sources of the mix, {tensor.name!r} is {form}. {RAGGED_CURE}.")
