"""Opening a loader's batch source from its checked arguments: local workers, a Dask cluster or a server."""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensorgen.api.bucket_by import check_bucket_by, read_bucket_values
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
from tensorgen.plan.requirements import is_lenient, require_batchable
from tensorgen.samples.layouts import Layout, check_layout
from tensorgen.samples.mixture import Mixture
from tensorgen.service.client import RemoteBatchSource, ServerAddress
from tensorgen.settings import Settings
from tensorgen.storage.paths import find_files
from tensorgen.util.text import counted
from tensorgen.util.urls import Access

logger = logging.getLogger("tensorgen")

_SET_BY_SERVER = "transform", "collate_fn", "batch_transform", "augment", "read_size", "disk_cache"


def requested_workers(num_workers: Any) -> int | None:
    """How many local workers the user asked for, or None for "auto" and for 0."""
    return None if num_workers == "auto" else num_workers or None


def open_local_source(
    source: SamplesSpec | Samples, settings: Settings, engine: Any, workers: int | None, bucket_by: Any
) -> tuple[LocalBatchSource, Samples]:
    """Start the workers, find the samples and plan their epochs. Returns the batch source, and those samples.

    `engine` is a Dask client or None, and `workers` is what `requested_workers` gave.
    """
    check_bucket_by(bucket_by)
    settings = replace(settings, bucketed=bucket_by is not None)
    if engine is not None:
        settings = _for_cluster(settings, engine, workers)
    runner = PipelineRunner(settings, engine)
    try:
        samples, mixture = prepare_samples(source, settings, runner)
        if bucket_by is not None:
            mixture = _with_bucket_values(samples, mixture, bucket_by, settings, runner)
        runner.use_plan(make_plan(mixture, settings))
        how = "on Dask" if engine is not None else f"with {counted(settings.num_workers, 'worker')}"
        logger.info("%s. Reading %s.", mixture, how)
        warn_of_chunking(runner.plan)
        return LocalBatchSource(runner), samples
    except BaseException:
        runner.close()
        raise


def _with_bucket_values(
    samples: Samples, mixture: Mixture, bucket_by: Any, settings: Settings, runner: PipelineRunner
) -> Mixture:
    """The mixture with each sample's value of `bucket_by`, which the loader's own workers read."""
    with FieldReader(settings.num_workers, runner) as field_reader, samples._field_lookup(field_reader) as lookup:
        tolerant = settings.on_error != "raise"
        values = read_bucket_values(samples._mixture, bucket_by, lookup, field_reader, tolerant=tolerant)
    return replace(mixture, bucket_values=values)


def _for_cluster(settings: Settings, engine: Any, workers: int | None) -> Settings:
    """Check that `engine` is a usable Dask client, and return the settings without local workers or a cache."""
    # Whoever has a client has imported `distributed`, so it need not be imported here.
    is_client: bool = isinstance(engine, getattr(sys.modules.get("distributed"), "Client", ()))
    if not is_client:
        raise ConfigError(f"engine must be None or a dask.distributed.Client, not {engine!r:.100}.")
    if engine.asynchronous:
        raise ConfigError("engine must be a Dask client that blocks, not one with asynchronous=True.")
    if workers is not None:
        raise ConfigError(
            "With an engine, the cluster's workers do the reading. Leave num_workers out, and scale the cluster "
            "instead."
        )
    if settings.cache_size:
        logger.warning("cache_size does nothing on Dask, whose workers share no memory.")
    return replace(settings, num_workers=0, cache_size=0)


def open_remote_source(
    server: ServerAddress,
    settings: Settings,
    server_arguments: dict[str, Any],
    *,
    on_error_given: bool,
    max_errors_given: bool,
) -> RemoteBatchSource:
    """Connect to a server, and refuse the arguments that only the server may set.

    `server_arguments` has those of them that `settings` cannot tell of, with None for each that the user left out.
    """
    given = server_arguments | {name: getattr(settings, name) for name in _SET_BY_SERVER}
    given["cache_size"] = settings.cache_size or None
    if names := [name for name, value in given.items() if value is not None]:
        raise ConfigError(
            f"The server sets {', '.join(names)}, so a client cannot. A client chooses batch_size, drop_last, "
            "shuffle, seed, rank, world_size, max_errors and timeout."
        )
    batch_source = RemoteBatchSource(server, settings)
    if on_error_given:
        policy = batch_source.describe()["settings"]["on_error"]
        if settings.on_error != policy:
            batch_source.close()
            raise ConfigError(
                f"The server sets on_error, and has {policy!r}. Start it with --on-error {settings.on_error}."
            )
    if max_errors_given:
        batch_source.limit_errors(settings.max_errors)
    logger.info("%s. Reading from %s.", batch_source.batch_spec.description, server.address)
    return batch_source


def samples_spec(
    paths: Any,
    inputs: Fields | None,
    outputs: Fields | None,
    layout: Layout,
    weights: Fields | None,
    settings: Settings,
    storage_options: Mapping[str, Any] | None = None,
) -> SamplesSpec | Samples:
    """Check all that can be checked before workers start. Returns a `Samples` as it is, and a spec for paths."""
    if isinstance(paths, Samples):
        if inputs is not None or outputs is not None or weights is not None or layout != "auto":
            raise ConfigError(
                "Samples already have their inputs, outputs, layout and sample_weight. Pass them to Samples(...), and "
                "not to the loader."
            )
        if storage_options is not None:
            raise ConfigError(
                "Samples already have their storage_options. Pass them to Samples(...), and not to the loader."
            )
        indexes = [index for sample_set in paths._mixture.sample_sets for index in sample_set.indexes]
        refuse_if_being_written(list(dict.fromkeys(path for index in indexes for path in index.paths)))
        return paths
    if isinstance(paths, list | tuple) and any(isinstance(item, Samples) for item in paths):
        raise ConfigError("A loader takes one Samples. To combine several, pass Samples.mix([...]).")
    check_fields(inputs, outputs, weights)
    check_layout(layout)
    files = find_files(paths, Access.checked(storage_options, settings.timeout))
    refuse_if_being_written(files)
    return SamplesSpec(
        files,
        inputs,
        outputs,
        weights,
        layout,
        id=None,
        tolerant=settings.on_error != "raise",
        ragged=is_lenient(settings),
    )


def prepare_samples(
    source: SamplesSpec | Samples, settings: Settings, runner: PipelineRunner
) -> tuple[Samples, Mixture]:
    """A loader's `Samples`, checked against its settings, and their mixture with its normalisation statistics.

    The loader's own workers do whatever scanning and reading that takes.
    """
    runner.start_engine()  # The workers start while this process goes on.
    with FieldReader(settings.num_workers, runner) as field_reader:
        if isinstance(source, Samples):
            samples = source
        else:
            samples = Samples.__new__(Samples)
            samples._set_up(Mixture((build_selection(source, field_reader),)), settings.num_workers, source.tolerant)
            samples._standardization = Standardization()
        require_batchable(samples._mixture, settings)
        return samples, samples._standardization.applied(samples._mixture, field_reader)
