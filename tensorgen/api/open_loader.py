"""From a loader's checked arguments to what supplies its batches: local workers, a Dask cluster or a server."""

from __future__ import annotations

import logging
import sys
from dataclasses import replace
from typing import Any

from tensorgen.api.build_samples import SamplesSpec, build_selection
from tensorgen.api.field_reader import FieldReader
from tensorgen.api.samples import Samples
from tensorgen.api.standardization import Standardization
from tensorgen.discovery.requested import Fields, check_fields
from tensorgen.discovery.scanner import refuse_if_being_written
from tensorgen.errors import ConfigError
from tensorgen.pipeline.local_source import LocalBatchSource
from tensorgen.pipeline.runner import PipelineRunner
from tensorgen.plan.chunking_warnings import warn_of_chunking
from tensorgen.plan.plan import make_plan
from tensorgen.plan.requirements import is_lenient, require_fit
from tensorgen.samples.layouts import Layout, check_layout
from tensorgen.samples.mixture import Mixture
from tensorgen.service.client import RemoteBatchSource, ServerAddress
from tensorgen.settings import Settings
from tensorgen.storage.paths import find_files
from tensorgen.util.text import counted

logger = logging.getLogger("tensorgen")


def count_given(num_workers: Any) -> int | None:
    """How many local workers have been asked for, if any have."""
    return None if num_workers == "auto" else num_workers or None


def open_local_source(
    source: SamplesSpec | Samples, settings: Settings, engine: Any, workers: int | None
) -> LocalBatchSource:
    if engine is not None:
        settings = _for_cluster(settings, engine, workers)
    runner = PipelineRunner(settings, engine)
    try:
        samples = prepare_samples(source, settings, runner)
        runner.use_plan(make_plan(samples, settings))
        how = "on Dask" if engine is not None else f"with {counted(settings.num_workers, 'worker')}"
        logger.info("%s. Reading %s.", samples, how)
        warn_of_chunking(runner.plan)
        return LocalBatchSource(runner)
    except BaseException:
        runner.close()
        raise


def _for_cluster(settings: Settings, engine: Any, workers: int | None) -> Settings:
    is_client: bool = isinstance(engine, getattr(sys.modules.get("distributed"), "Client", ()))
    if not is_client:
        raise ConfigError(f"engine must be None or a dask.distributed.Client, not {engine!r:.100}.")
    if engine.asynchronous:
        raise ConfigError("engine must be a Dask client that blocks, not one with asynchronous=True.")
    if workers is not None:
        raise ConfigError("With an engine, the cluster's workers do the reading. Leave num_workers out, and scale it.")
    if settings.cache_size:
        logger.warning("cache_size does nothing on Dask, whose workers share no memory.")
    return replace(settings, num_workers=0, cache_size=0)


def open_remote_source(
    server: ServerAddress, settings: Settings, given: dict[str, Any], *, on_error: bool, max_errors: bool
) -> RemoteBatchSource:
    """`given` has None for each argument that was left out. The flags say whether those two were given."""
    given = given | {name: getattr(settings, name) for name in ("transform", "batch_transform", "augment")}
    given["cache_size"] = settings.cache_size or None
    if names := [name for name, value in given.items() if value is not None]:
        raise ConfigError(
            f"The server sets {', '.join(names)}, so a client cannot. A client chooses batch_size, drop_last, "
            "shuffle, seed, rank, world_size, max_errors and timeout."
        )
    batch_source = RemoteBatchSource(server, settings)
    if on_error and settings.on_error != (policy := batch_source.describe()["settings"]["on_error"]):
        batch_source.close()
        raise ConfigError(
            f"The server sets on_error, and has {policy!r}. Start it with --on-error {settings.on_error}."
        )
    if max_errors:
        batch_source.limit_errors(settings.max_errors)
    logger.info("%s. Reading from %s.", batch_source.batch_spec.summary, server.address)
    return batch_source


def samples_spec(
    paths: Any,
    inputs: Fields | None,
    outputs: Fields | None,
    layout: Layout,
    weights: Fields | None,
    settings: Settings,
) -> SamplesSpec | Samples:
    """Check all that can be checked before workers start."""
    if isinstance(paths, Samples):
        if inputs is not None or outputs is not None or weights is not None or layout != "auto":
            raise ConfigError("Samples already have their inputs, outputs, layout and sample_weight. Pass them there.")
        refuse_if_being_written(
            list({p: None for sample_set in paths._mixture.sample_sets for i in sample_set.indexes for p in i.paths})
        )
        return paths
    if isinstance(paths, list | tuple) and any(isinstance(each, Samples) for each in paths):
        raise ConfigError("A loader takes one Samples. To draw on several, pass Samples.mix([...]).")
    check_fields(inputs, outputs, weights)
    check_layout(layout)
    files = find_files(paths)
    refuse_if_being_written(files)
    return SamplesSpec(
        files, inputs, outputs, weights, layout, None, settings.on_error != "raise", is_lenient(settings)
    )


def prepare_samples(source: SamplesSpec | Samples, settings: Settings, runner: PipelineRunner) -> Mixture:
    """The loader's own workers do whatever scanning and reading that takes."""
    runner.with_engine(lambda _: None)  # They start meanwhile.
    with FieldReader(settings.num_workers, runner) as field_reader:
        mixture = source._mixture if isinstance(source, Samples) else Mixture((build_selection(source, field_reader),))
        require_fit(mixture, settings)
        return (source._figures if isinstance(source, Samples) else Standardization()).applied(mixture, field_reader)
