"""From a loader's checked arguments to what supplies its batches: local workers, a Dask cluster or a server."""

from __future__ import annotations

import logging
import sys
from dataclasses import replace
from typing import Any

from tensorgen.batches.advice import warn_of_chunking
from tensorgen.batches.plan import make_plan
from tensorgen.batches.runtime import Runtime
from tensorgen.batches.supply import OwnSupply
from tensorgen.datasets.admission import admit
from tensorgen.datasets.building import Description
from tensorgen.datasets.samples import Samples
from tensorgen.errors import ConfigError
from tensorgen.service.client import ServedSupply, Server
from tensorgen.settings import Settings
from tensorgen.words import counted

logger = logging.getLogger("tensorgen")


def count_given(num_workers: Any) -> int | None:
    """How many local workers have been asked for, if any have."""
    return None if num_workers == "auto" else num_workers or None


def own_supply(source: Description | Samples, settings: Settings, engine: Any, workers: int | None) -> OwnSupply:
    if engine is not None:
        settings = _for_cluster(settings, engine, workers)
    runtime = Runtime(settings, engine)
    try:
        samples = admit(source, settings, runtime)
        runtime.follow(make_plan(samples, settings))
        how = "on Dask" if engine is not None else f"with {counted(settings.num_workers, 'worker')}"
        logger.info("%s. Reading %s.", samples, how)
        warn_of_chunking(runtime.plan)
        return OwnSupply(runtime)
    except BaseException:
        runtime.close()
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


def served_supply(
    server: Server, settings: Settings, given: dict[str, Any], *, on_error: bool, max_errors: bool
) -> ServedSupply:
    """`given` has None for each argument that was left out. The flags say whether those two were given."""
    given = given | {name: getattr(settings, name) for name in ("transform", "batch_transform", "augment")}
    given["cache_size"] = settings.cache_size or None
    if names := [name for name, value in given.items() if value is not None]:
        raise ConfigError(
            f"The server sets {', '.join(names)}, so a client cannot. A client chooses batch_size, drop_last, "
            "shuffle, seed, rank, world_size, max_errors and timeout."
        )
    supply = ServedSupply(server, settings)
    if on_error and settings.on_error != (policy := supply.describe()["settings"]["on_error"]):
        supply.close()
        raise ConfigError(
            f"The server sets on_error, and has {policy!r}. Start it with --on-error {settings.on_error}."
        )
    if max_errors:
        supply.limit_errors(settings.max_errors)
    logger.info("%s. Reading from %s.", supply.manifest.summary, server.address)
    return supply
