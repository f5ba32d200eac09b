"""What a server answers: a header of JSON, and for a batch a raw frame for each array."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Any, NamedTuple

from tensorgen import errors
from tensorgen.batches.delivery import Delivery, Lost
from tensorgen.batches.manifest import Manifest
from tensorgen.batches.messages import Made
from tensorgen.batches.packing import Array
from tensorgen.errors import DataError, Fault, TensorgenError, WorkerError
from tensorgen.fields.summary import Watched
from tensorgen.fields.tensor import Form, Watch
from tensorgen.samples.structure import build, flatten
from tensorgen.service.requests import VERSION
from tensorgen.service.values import decode_array, decode_type, decode_value, encode_array, encode_type, encode_value

Frames = list[Any]

_DATA_ERRORS = {kind.__name__: kind for kind in (DataError, errors.DeadlySample, errors.StallingSample)}
_OTHER_ERRORS = {kind.__name__: kind for kind in (errors.ConfigError, WorkerError, errors.WorkerTimeout)}


class Described(NamedTuple):
    manifest: Manifest
    #: The fingerprint of the server's data.
    data: str
    #: The part of a checkpoint that is the same at every step.
    state: dict[str, Any]
    #: How many batches to ask for ahead.
    in_flight: int
    #: For a tour: its legs, its samples, and what is not among them.
    legs: int = 1
    total: int = 0
    failed: Sequence[Fault] = ()


class Reply(NamedTuple):
    kind: str
    id: int | None
    header: dict[str, Any]
    frames: Frames


def _header(kind: str, id: int | None, **fields: Any) -> bytes:
    return json.dumps({"version": VERSION, "kind": kind, "id": id, **fields}).encode()


PULSE: Frames = [_header("pulse", None)]


def encode_error(id: int | None, error: TensorgenError) -> Frames:
    places = {name: getattr(error, name, None) for name in ("path", "dataset", "sample")}
    name = next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return [_header("error", id, error=name, message=str(error), **places)]


def encode_description(id: int, described: Described) -> Frames:
    manifest = described.manifest
    fields = {name: getattr(manifest, name) for name in Manifest.__dataclass_fields__} | {
        "template": encode_value(manifest.template),
        "forms": [[shape, None if dtype is None else encode_type(dtype)] for shape, dtype in manifest.forms],
        "padding": encode_value(manifest.padding),
        "watched": encode_value(manifest.watched),
        "faults": list(map(astuple, manifest.faults)),
    }
    rest = described._asdict() | {"manifest": fields, "failed": list(map(astuple, described.failed))}
    return [_header("description", id, **rest)]


def encode_batch(id: int, delivery: Delivery, restarts: int, work: dict[Any, float]) -> Frames:
    leaves: list[Array] = []
    template = flatten(delivery.batch, leaves)
    arrays, contents = zip(*map(encode_array, [delivery.samples, delivery.seen, *leaves]), strict=True)
    bytes_read, chunks_decoded = delivery.take_work()
    header = _header(
        "batch",
        id,
        template=encode_value(template),
        arrays=arrays,
        ids=delivery.ids,
        repeated=delivery.repeated,
        lost=[[*astuple(fault), kind.__name__] for fault, kind in delivery.lost],
        unlabelled=[[*astuple(fault), leaf] for leaf, fault in delivery.unlabelled],
        random=delivery.random,
        bytes_read=bytes_read,
        chunks_decoded=chunks_decoded,
        restarts=restarts,
        work_seconds=work,
    )
    return [header, *contents]


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except TensorgenError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        raise WorkerError(f"The server's answer is malformed ({type(error).__name__}: {error!s:.200}).") from None


def parse_reply(frames: Frames) -> Reply:
    """Each function here raises only tensorgen's own errors, whatever the frames hold."""
    with _reading():
        header = json.loads(bytes(frames[0]))
        if header["version"] != VERSION:
            raise errors.ConfigError(
                f"The server speaks version {header['version']!r:.20} of the protocol, and this tensorgen version "
                f"{VERSION}. Use one tensorgen at both ends."
            )
        return Reply(str(header["kind"]), None if header["id"] is None else int(header["id"]), header, frames[1:])


def raise_if_error(reply: Reply) -> None:
    with _reading():
        if reply.kind == "error":
            name, message = reply.header["error"], str(reply.header["message"])
            if name in _DATA_ERRORS:
                raise _DATA_ERRORS[name](message, **{key: reply.header[key] for key in ("path", "dataset", "sample")})
            raise _OTHER_ERRORS.get(name, WorkerError)(message)


def decode_description(reply: Reply) -> Described:
    raise_if_error(reply)
    with _reading():
        header = reply.header
        fields = {name: header["manifest"][name] for name in Manifest.__dataclass_fields__}
        fields |= {name: decode_value(fields[name]) for name in ("template", "padding", "sizes")}
        fields["forms"] = [Form(decode_value(s), None if t is None else decode_type(t)) for s, t in fields["forms"]]
        fields["watched"] = [Watched(n, at, Watch(*w), *rest) for n, at, w, *rest in decode_value(fields["watched"])]
        fields["faults"] = [Fault(*each) for each in fields["faults"]]
        in_flight, legs, total = (int(header[name]) for name in ("in_flight", "legs", "total"))
        failed = [Fault(*each) for each in header["failed"]]
        return Described(Manifest(**fields), str(header["data"]), dict(header["state"]), in_flight, legs, total, failed)


def decode_batch(reply: Reply) -> tuple[Delivery, int, dict[str, float]]:
    """With the server's restarts and its workers' seconds since the batch before."""
    raise_if_error(reply)
    with _reading():
        header = reply.header
        samples, seen, *leaves = (decode_array(*each) for each in zip(header["arrays"], reply.frames, strict=True))
        delivery = Delivery(
            build(decode_value(header["template"]), leaves),
            samples,
            Made(int(header["bytes_read"]), int(header["chunks_decoded"])),
            int(header["repeated"]),
            seen=seen,
            lost=[Lost(Fault(*fault), _DATA_ERRORS[kind]) for *fault, kind in header["lost"]],
            unlabelled=[(int(leaf), Fault(*fault)) for *fault, leaf in header["unlabelled"]],
            random=bool(header["random"]),
            ids=header["ids"],
        )
        return delivery, int(header["restarts"]), {key: float(value) for key, value in header["work_seconds"].items()}
