"""Turning results into values that JSON can hold, and reading those that were recorded."""

import hashlib
import json
from pathlib import Path

import numpy as np

RELEASED = Path(__file__).parent / "released"

#: Keys whose sentences are for people to read, and may be reworded.
SENTENCES = {"cause", "cost", "why_not", "detail", "notes", "message", "summary", "refusal", "not_copied"}


def released(name):
    return json.loads((RELEASED / f"{name}.json").read_text(encoding="utf-8"))


def digest(value):
    """It covers a value's structure, and the type, the shape and the bytes of each array."""
    return hashlib.sha256(json.dumps(_spelt_out(value)).encode()).hexdigest()[:16]


def _spelt_out(value):
    if isinstance(value, dict):
        return {key: _spelt_out(member) for key, member in value.items()}
    if isinstance(value, tuple | list):
        return [_spelt_out(member) for member in value]
    if isinstance(value, np.ndarray):
        return f"{value.dtype.str} {value.shape} {value.tobytes().hex()}"
    return value


def portable(value, varying=()):
    """JSON without this run's folder, and with only the type of each sentence and of each `varying` key."""
    if isinstance(value, dict):
        hidden = {*SENTENCES, *varying}
        return {k: f"<{type(v).__name__}>" if k in hidden else portable(v, varying) for k, v in value.items()}
    if isinstance(value, list):
        return [portable(member, varying) for member in value]
    return value.replace(f"{Path.cwd()}/", "") if isinstance(value, str) else value
