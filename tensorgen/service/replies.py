"""A server's replies: a header of JSON, and for a batch a raw frame for each array.

The functions that read a reply raise only tensorgen's own errors, whatever the frames hold.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorgen import errors
from tensorgen.errors import DataError, TensorgenError, WorkerError
from tensorgen.faults import Cause, Fault, FaultKind, error_type_of
from tensorgen.fields.array_spec import ArraySpec
from tensorgen.fields.bound_field import SummarySpec
from tensorgen.fields.summary import SummaryColumn
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.plan.batch_spec import BatchSpec
from tensorgen.plan.tasks import BatchResult
from tensorgen.service.encoding import decode_array, decode_type, decode_value, encode_array, encode_type, encode_value
from tensorgen.service.requests import VERSION
from tensorgen.util.arrays import Array
from tensorgen.util.tree import build, flatten

#: One ZeroMQ message.
Frames = list[Any]

#: Errors by their names in the protocol. Each comes before its base classes.
_DATA_ERRORS: dict[str, type[DataError]] = {
    "DeadlySample": errors.DeadlySample,
    "StallingSample": errors.StallingSample,
    "DataError": DataError,
}
#: A failed sample's fault kind, by the name of its error.
_FAULT_KINDS = {
    "DeadlySample": FaultKind.KILLS_WORKER,
    "StallingSample": FaultKind.STALLS_WORKER,
    "DataError": FaultKind.REMOTE,
}
_ERRORS: dict[str, type[TensorgenError]] = {
    **_DATA_ERRORS,
    "ConfigError": errors.ConfigError,
    "WorkerTimeout": errors.WorkerTimeout,
    "WorkerError": WorkerError,
}


class DescribeReply(NamedTuple):
    """A server's reply to "describe": what the batches will be like under one client's settings."""

    batch_spec: BatchSpec
    #: The fingerprint of the server's data.
    fingerprint: str
    #: The part of a checkpoint that is the same at every step.
    state: dict[str, Any]
    #: How many batches to ask for ahead.
    in_flight: int
    #: For a full pass: how many segments and samples it has, and the faults of the samples that it leaves out.
    segments: int = 1
    total: int = 0
    failed: Sequence[Fault] = ()


class Reply(NamedTuple):
    """A message from the server, with its header parsed and the rest still encoded."""

    #: "description", "batch", "error" or "pulse".
    kind: str
    #: The id of the request that it answers, if there is one.
    id: int | None
    header: dict[str, Any]
    #: The frames after the header.
    frames: Frames


def _header(kind: str, id: int | None, entries: dict[str, Any]) -> bytes:
    return json.dumps({"version": VERSION, "kind": kind, "id": id, **entries}).encode()


#: The heartbeat, which says only that the server is alive.
PULSE: Frames = [_header("pulse", None, {})]


def encode_error(id: int | None, error: TensorgenError) -> Frames:
    path = dataset = sample = None
    if isinstance(error, DataError):
        path, dataset, sample = error.path, error.dataset, error.sample
    name = _error_name(type(error))
    return [
        _header("error", id, {"error": name, "message": str(error), "path": path, "dataset": dataset, "sample": sample})
    ]


def _error_name(error_type: type[TensorgenError]) -> str:
    """The protocol's name for an error type, or for the nearest of its base classes that has one."""
    return next((name for name, base in _ERRORS.items() if issubclass(error_type, base)), "TensorgenError")


def _encode_fault(fault: Fault) -> list[Any]:
    return [fault.file, fault.dataset, fault.sample, fault.cause]


def _decode_fault(encoded: list[Any], kind: FaultKind = FaultKind.REMOTE) -> Fault:
    file, dataset, sample, cause = encoded
    return Fault(file, dataset, sample, Cause(kind, cause))


def encode_description(id: int, description: DescribeReply) -> Frames:
    entries = {
        "manifest": _encode_batch_spec(description.batch_spec),
        "data": description.fingerprint,
        "state": description.state,
        "in_flight": description.in_flight,
        "legs": description.segments,
        "total": description.total,
        "failed": [_encode_fault(fault) for fault in description.failed],
    }
    header = _header("description", id, entries)
    return [header]


def _encode_batch_spec(batch_spec: BatchSpec) -> dict[str, Any]:
    return {
        "summary": batch_spec.description,
        "template": encode_value(batch_spec.template),
        "names": batch_spec.names,
        "forms": [[spec.shape, None if spec.dtype is None else encode_type(spec.dtype)] for spec in batch_spec.specs],
        "padding": encode_value(batch_spec.padding),
        "transformed": batch_spec.transformed,
        "watched": [
            encode_value(
                [
                    column.name,
                    column.start,
                    [column.summary_spec.kind, column.summary_spec.shape],
                    column.classes,
                    column.may_be_labels,
                ]
            )
            for column in batch_spec.summary_columns
        ],
        "faults": [_encode_fault(fault) for fault in batch_spec.faults],
        "batches": batch_spec.batches,
        "samples": batch_spec.samples,
        "sizes": batch_spec.first_and_last_size,
        "even_size": batch_spec.even_size,
        "world_size": batch_spec.world_size,
        "max_errors": batch_spec.max_errors,
        **({"collated": True} if batch_spec.collated else {}),
    }


def _decode_batch_spec(encoded: dict[str, Any]) -> BatchSpec:
    return BatchSpec(
        description=encoded["summary"],
        template=decode_value(encoded["template"]),
        names=encoded["names"],
        specs=[
            ArraySpec(decode_value(shape), None if dtype is None else decode_type(dtype))
            for shape, dtype in encoded["forms"]
        ],
        padding=decode_value(encoded["padding"]),
        transformed=encoded["transformed"],
        summary_columns=[
            SummaryColumn(name, start, SummarySpec(kind, shape), classes, counted)
            for name, start, (kind, shape), classes, counted in decode_value(encoded["watched"])
        ],
        faults=[_decode_fault(fault) for fault in encoded["faults"]],
        batches=encoded["batches"],
        samples=encoded["samples"],
        first_and_last_size=decode_value(encoded["sizes"]),
        even_size=encoded["even_size"],
        world_size=encoded["world_size"],
        max_errors=encoded["max_errors"],
        collated=bool(encoded.get("collated")),
    )


def encode_batch(id: int, loaded: LoadedBatch, restarts: int, work_seconds: dict[Any, float]) -> Frames:
    """A batch as frames, with the worker restarts and the workers' seconds since the client's batch before."""
    leaves: list[Array] = []
    template = flatten(loaded.batch, leaves)
    arrays, contents = zip(*map(encode_array, [loaded.samples, loaded.summary_rows, *leaves]), strict=True)
    bytes_read, chunks_decoded = loaded.take_work()
    entries = {
        "template": encode_value(template),
        "arrays": arrays,
        "ids": loaded.ids,
        "repeated": loaded.repeated,
        "lost": [[*_encode_fault(fault), _error_name(error_type_of(fault))] for fault in loaded.faults],
        "unlabelled": [[*_encode_fault(fault), leaf] for leaf, fault in loaded.unlabelled],
        "random": loaded.drew_randomly,
        "bytes_read": bytes_read,
        "chunks_decoded": chunks_decoded,
        "restarts": restarts,
        "work_seconds": work_seconds,
    }
    if loaded.places is not None:
        entries["places"] = loaded.places.tolist()
    header = _header("batch", id, entries)
    return [header, *contents]


@contextlib.contextmanager
def _malformed_as_worker_error() -> Iterator[None]:
    try:
        yield
    except TensorgenError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        raise WorkerError(f"The server's answer is malformed ({type(error).__name__}: {error!s:.200}).") from None


def parse_reply(frames: Frames) -> Reply:
    """Parse a message's header, and check the version of its protocol."""
    with _malformed_as_worker_error():
        header = json.loads(bytes(frames[0]))
        if header["version"] != VERSION:
            raise errors.ConfigError(
                f"The server speaks version {header['version']!r:.20} of the protocol, and this tensorgen version "
                f"{VERSION}. Use one tensorgen at both ends."
            )
        kind = str(header["kind"])
        id = None if header["id"] is None else int(header["id"])
        return Reply(kind, id, header, frames[1:])


def raise_if_error(reply: Reply) -> None:
    with _malformed_as_worker_error():
        if reply.kind == "error":
            name, message = reply.header["error"], str(reply.header["message"])
            if name in _DATA_ERRORS:
                raise _DATA_ERRORS[name](message, **{key: reply.header[key] for key in ("path", "dataset", "sample")})
            raise _ERRORS.get(name, WorkerError)(message)


def decode_description(reply: Reply) -> DescribeReply:
    raise_if_error(reply)
    with _malformed_as_worker_error():
        header = reply.header
        return DescribeReply(
            batch_spec=_decode_batch_spec(header["manifest"]),
            fingerprint=str(header["data"]),
            state=dict(header["state"]),
            in_flight=int(header["in_flight"]),
            segments=int(header["legs"]),
            total=int(header["total"]),
            failed=[_decode_fault(fault) for fault in header["failed"]],
        )


def decode_batch(reply: Reply) -> tuple[LoadedBatch, int, dict[str, float]]:
    """The batch in a reply, with the server's worker restarts and its workers' seconds since the batch before."""
    raise_if_error(reply)
    with _malformed_as_worker_error():
        header = reply.header
        samples, summary_rows, *leaves = (
            decode_array(description, frame) for description, frame in zip(header["arrays"], reply.frames, strict=True)
        )
        loaded = LoadedBatch(
            build(decode_value(header["template"]), leaves),
            samples,
            BatchResult(int(header["bytes_read"]), int(header["chunks_decoded"])),
            int(header["repeated"]),
            summary_rows=summary_rows,
            faults=[_decode_fault(fault, _FAULT_KINDS[error]) for *fault, error in header["lost"]],
            unlabelled=[(int(leaf), _decode_fault(fault)) for *fault, leaf in header["unlabelled"]],
            drew_randomly=bool(header["random"]),
            ids=header["ids"],
            places=np.array(header["places"], np.int64).reshape(samples.shape) if "places" in header else None,
        )
        return loaded, int(header["restarts"]), {key: float(value) for key, value in header["work_seconds"].items()}
