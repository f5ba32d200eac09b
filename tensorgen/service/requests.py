"""A client's requests, and the limits on them. A request is a little flat JSON, and holds no name and no path."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tensorgen.order.rest_of_epoch import EarlierRun
from tensorgen.plan.checkpoint import are_within_limits, parse_runs
from tensorgen.plan.tasks import Mode
from tensorgen.settings import Settings

VERSION = 1

MOST_REQUEST_BYTES = 1024
#: ZeroMQ drops a connection that announces a longer frame, before it takes any of it in.
MOST_FRAME_BYTES = 64 * 1024
#: How many of a client's requests may wait for their answers.
MOST_WAITING = 32
MOST_CLIENTS = 256

#: The epochs of a mix as a state without "rounds" has them. A client asks only if the server's state has that key.
FIXED_TURNS = "epochs in fixed turns"
#: The protocol's names for the loader's epochs, and for the two kinds of full pass.
VIEWS = {"epochs": Mode.TRAIN, "whole": Mode.EVAL, "predict": Mode.PREDICT, FIXED_TURNS: Mode.TRAIN}

_FINGERPRINT = re.compile(r"([0-9a-f]{32})?")
# The keys of a request, with the values that each may have.
_NUMBERS = {
    "id": range(1 << 53),
    "batch_size": range(1, 1 << 31),
    "seed": range(1 << 256),
    "rank": range(1 << 20),
    "world_size": range(1, (1 << 20) + 1),
    "leg": range(1 << 20),
    "epoch": range(1 << 31),
    "batch": range(1 << 53),
}
_CHOICES = {"op": ("describe", "batch"), "view": tuple(VIEWS)}
_FLAGS = ("drop_last", "shuffle", "ahead", "ids", "restart")
_KEYS = {"version", "data", *_NUMBERS, *_CHOICES, *_FLAGS}


class ClientSettings(NamedTuple):
    """The settings that a client chooses. With the server's data, they determine every byte of every batch."""

    batch_size: int
    drop_last: bool
    shuffle: bool
    seed: int
    rank: int
    world_size: int
    #: One of `VIEWS`, and for a full pass which of its segments.
    view: str = "epochs"
    segment: int = 0
    #: For the rest of an epoch, the runs that delivered its start. `view` is then the first one's.
    earlier: tuple[EarlierRun, ...] = ()

    @classmethod
    def of(cls, settings: Settings) -> ClientSettings:
        return cls(
            settings.batch_size, settings.drop_last, settings.shuffle, settings.seed, settings.rank, settings.world_size
        )

    def applied_to(self, settings: Settings) -> Settings:
        """The server's settings, with those that a client chooses replaced by these."""
        return replace(
            settings,
            batch_size=self.batch_size,
            drop_last=self.drop_last,
            shuffle=self.shuffle,
            seed=self.seed,
            rank=self.rank,
            world_size=self.world_size,
        )


class Request(NamedTuple):
    """One request from a client. It is complete in itself, so it can be sent again over a new connection."""

    settings: ClientSettings
    #: "describe" or "batch".
    op: str
    epoch: int = 0
    batch: int = 0
    #: Whether the batches after it will be wanted too.
    ahead: bool = False
    #: Whether the batch is to come with its samples' ids.
    ids: bool = False
    #: The request's own number, which the reply repeats.
    id: int = 0
    #: The fingerprint of the data that the client has begun with, or nothing.
    fingerprint: str = ""
    #: Whether the client's earlier requests need no answer any more.
    restart: bool = False


class MalformedRequest(Exception):
    """The error for a request that breaks the protocol. `id` is the request's, if it has a valid one."""

    def __init__(self, message: str, id: int | None = None) -> None:
        super().__init__(message)
        self.id = id


def encode_request(request: Request) -> bytes:
    client_settings = request.settings
    entries: dict[str, Any] = {
        "version": VERSION,
        "batch_size": client_settings.batch_size,
        "drop_last": client_settings.drop_last,
        "shuffle": client_settings.shuffle,
        "seed": client_settings.seed,
        "rank": client_settings.rank,
        "world_size": client_settings.world_size,
        "view": client_settings.view,
        "leg": client_settings.segment,
        "op": request.op,
        "epoch": request.epoch,
        "batch": request.batch,
        "ahead": request.ahead,
        "ids": request.ids,
        "id": request.id,
        "data": request.fingerprint,
        "restart": request.restart,
    }
    if client_settings.earlier:
        entries["earlier"] = client_settings.earlier
    return json.dumps(entries).encode()


def parse_request(frames: Sequence[bytes]) -> Request:
    """Parse and check a request from an untrusted client.

    It raises `MalformedRequest`, and nothing else. The message repeats nothing that was sent.
    """
    if len(frames) != 1:
        raise MalformedRequest("A request is one frame.")
    if len(frames[0]) > MOST_REQUEST_BYTES:
        raise MalformedRequest(f"A request may have {MOST_REQUEST_BYTES:,} bytes.")
    try:
        entries = json.loads(frames[0].decode())
    except (ValueError, RecursionError):
        entries = None
    if not isinstance(entries, dict):
        raise MalformedRequest("A request is a JSON object, in UTF-8.")
    id = entries["id"] if _unmet_requirement("id", entries.get("id")) is None else None
    if type(entries.get("version")) is not int or entries["version"] != VERSION:
        raise MalformedRequest(
            f"This server speaks version {VERSION} of the protocol. Use one tensorgen at both ends.", id
        )
    earlier = parse_runs(entries.pop("earlier", []))
    if earlier is None or not are_within_limits(earlier):
        raise MalformedRequest("earlier must be a short list of [batch_size, world_size, batch].", id)
    if entries.keys() != _KEYS:
        raise MalformedRequest(f"A request has exactly these keys: {', '.join(sorted(_KEYS))}.", id)
    del entries["version"]
    for name, value in entries.items():
        if wanted := _unmet_requirement(name, value):
            raise MalformedRequest(f"{name} must be {wanted}.", id)
    if entries["rank"] >= entries["world_size"]:
        raise MalformedRequest("rank must be below world_size.", id)
    client_settings = ClientSettings(
        batch_size=entries["batch_size"],
        drop_last=entries["drop_last"],
        shuffle=entries["shuffle"],
        seed=entries["seed"],
        rank=entries["rank"],
        world_size=entries["world_size"],
        view=entries["view"],
        segment=entries["leg"],
        earlier=earlier if VIEWS[entries["view"]] == Mode.TRAIN else (),
    )
    return Request(
        client_settings,
        op=entries["op"],
        epoch=entries["epoch"],
        batch=entries["batch"],
        ahead=entries["ahead"],
        ids=entries["ids"],
        id=entries["id"],
        fingerprint=entries["data"],
        restart=entries["restart"],
    )


def _unmet_requirement(name: str, value: Any) -> str | None:
    """What the value of a request's key must be, in words, or None if it is valid."""
    if name in _NUMBERS:
        allowed = _NUMBERS[name]
        return (
            None if type(value) is int and value in allowed else f"a whole number from {allowed[0]} to {allowed[-1]:,}"
        )
    if name in _CHOICES:
        return None if value in _CHOICES[name] else f"one of {', '.join(_CHOICES[name])}"
    if name == "data":
        return None if isinstance(value, str) and _FINGERPRINT.fullmatch(value) else "a fingerprint, or empty"
    return None if isinstance(value, bool) else "true or false"
