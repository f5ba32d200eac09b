"""What a client may ask. A request is a little flat JSON, and holds no name and no path."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tensorgen.plan.tasks import Mode
from tensorgen.settings import Settings

VERSION = 1

MOST_REQUEST_BYTES = 1024
#: ZeroMQ drops a connection that announces a longer frame, before it takes any of it in.
MOST_FRAME_BYTES = 64 * 1024
#: How many of a client's requests may wait for their answers.
MOST_WAITING = 32
MOST_CLIENTS = 256

VIEWS = {"epochs": Mode.TRAIN, "whole": Mode.EVAL, "predict": Mode.PREDICT}

_FINGERPRINT = re.compile(r"([0-9a-f]{32})?")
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
_WORDS = {"op": ("describe", "batch"), "view": tuple(VIEWS)}
_FLAGS = ("drop_last", "shuffle", "ahead", "ids", "restart")
_KEYS = {"version", "data", *_NUMBERS, *_WORDS, *_FLAGS}


class ClientSettings(NamedTuple):
    """What a client chooses. With the data, it sets every byte of every batch."""

    batch_size: int
    drop_last: bool
    shuffle: bool
    seed: int
    rank: int
    world_size: int
    view: str = "epochs"
    segment: int = 0

    @classmethod
    def of(cls, settings: Settings) -> ClientSettings:
        return cls(
            settings.batch_size, settings.drop_last, settings.shuffle, settings.seed, settings.rank, settings.world_size
        )

    def applied_to(self, settings: Settings) -> Settings:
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
    settings: ClientSettings
    op: str
    epoch: int = 0
    batch: int = 0
    #: Whether the batches after it will be wanted too.
    ahead: bool = False
    ids: bool = False
    id: int = 0
    #: The fingerprint of the data that the client has begun with, or nothing.
    fingerprint: str = ""
    #: Whether its earlier requests need no answer any more.
    restart: bool = False


class MalformedRequest(Exception):
    """`id` is the request's, if it has a sound one."""

    def __init__(self, message: str, id: int | None = None) -> None:
        super().__init__(message)
        self.id = id


def encode_request(request: Request) -> bytes:
    client_settings = request.settings
    fields = {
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
    return json.dumps(fields).encode()


def parse_request(frames: Sequence[bytes]) -> Request:
    """Raises `MalformedRequest`, and nothing else. The message repeats nothing that was sent."""
    if len(frames) != 1:
        raise MalformedRequest("A request is one frame.")
    if len(frames[0]) > MOST_REQUEST_BYTES:
        raise MalformedRequest(f"A request may have {MOST_REQUEST_BYTES:,} bytes.")
    try:
        fields = json.loads(frames[0].decode())
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise MalformedRequest("A request is a JSON object, in UTF-8.")
    id = fields["id"] if _fault("id", fields.get("id")) is None else None
    if type(fields.get("version")) is not int or fields["version"] != VERSION:
        raise MalformedRequest(
            f"This server speaks version {VERSION} of the protocol. Use one tensorgen at both ends.", id
        )
    if fields.keys() != _KEYS:
        raise MalformedRequest(f"A request has exactly these keys: {', '.join(sorted(_KEYS))}.", id)
    del fields["version"]
    for name, value in fields.items():
        if wanted := _fault(name, value):
            raise MalformedRequest(f"{name} must be {wanted}.", id)
    if fields["rank"] >= fields["world_size"]:
        raise MalformedRequest("rank must be below world_size.", id)
    client_settings = ClientSettings(
        batch_size=fields["batch_size"],
        drop_last=fields["drop_last"],
        shuffle=fields["shuffle"],
        seed=fields["seed"],
        rank=fields["rank"],
        world_size=fields["world_size"],
        view=fields["view"],
        segment=fields["leg"],
    )
    return Request(
        client_settings,
        op=fields["op"],
        epoch=fields["epoch"],
        batch=fields["batch"],
        ahead=fields["ahead"],
        ids=fields["ids"],
        id=fields["id"],
        fingerprint=fields["data"],
        restart=fields["restart"],
    )


def _fault(name: str, value: Any) -> str | None:
    """What the value should have been, if it is not that."""
    if name in _NUMBERS:
        span = _NUMBERS[name]
        return None if type(value) is int and value in span else f"a whole number from {span[0]} to {span[-1]:,}"
    if name in _WORDS:
        return None if value in _WORDS[name] else f"one of {', '.join(_WORDS[name])}"
    if name == "data":
        return None if isinstance(value, str) and _FINGERPRINT.fullmatch(value) else "a fingerprint, or empty"
    return None if isinstance(value, bool) else "true or false"
