"""The pinned reports of the commands, and the shards that `repack` writes. Paths are below the working folder."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys

import h5py
import numpy as np

from pins.digests import RELEASED, digest, portable
from tensorgen import Groups, Loader, Samples
from tensorgen.cli.main import main

RECIPE = """
from pins import streams

def mix():
    return streams.two_sources()

def windows():
    return streams.windows("gzip_episodes.h5", stride=2, pad="edge")

def patches():
    return streams.patches("gzip_volumes", stride=4)

def table():
    return streams.CASES["files: a table"][0]()

def validated():
    return streams.rows(inputs=streams.Field("x", validate=lambda x: x[0, 0] > -35))
"""

#: `bytes` and `stored_bytes` of compressed data depend on the version of the compressor.
REPORTS = {
    "inspect gzip_blocks": {"stored_bytes"},
    "inspect cohort": {"stored_bytes"},
    "inspect episodes.h5": (),
    "inspect faulty": (),
    "inspect recipe.py:mix": {"stored_bytes"},
    "inspect recipe.py:windows": {"stored_bytes"},
    "inspect recipe.py:patches": {"stored_bytes"},
    "check gzip_blocks --workers 0": (),
    "check faulty --workers 0": (),
    "check cohort --workers 0": (),
    "check sequences.h5 --workers 0": (),
    "check recipe.py:table --workers 0": (),
    "check recipe.py:validated --workers 0": (),
    "repack gzip_blocks --output out --shard-size 6000 --shuffle-buffer 4608 --workers 0": {"bytes"},
    "repack faulty --inputs x --outputs y --output out --on-error skip --workers 0": {"bytes"},
    "repack episodes.h5 --output out --seed 3 --workers 0": {"bytes"},
    "repack sequences.h5 --inputs tokens name --outputs y --output out --workers 0": {"bytes"},
}
#: Shards that a release wrote are kept for these, by the name of their folder.
KEPT_SHARDS = {
    "repacked_rows": ("repack cohort --inputs ecg --outputs y --layout files", ("ecg", "y", "auto")),
    "repacked_groups": ("repack cohort --inputs beats --outputs y --layout files", ("beats", "y", Groups("samples"))),
}
PROFILE = "profile gzip_blocks --workers 0,1 --seconds 0.3 --step-ms 1 --baseline"


def run(arguments):
    """A command's exit status, and the JSON that it prints."""
    with open("recipe.py", "w") as file:
        file.write(RECIPE)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main([*arguments.split(), "--json"])
    return status, json.loads(printed.getvalue())


def report(arguments):
    """A report as text, so that the order of its keys counts, and what any shards that it lists hold."""
    shutil.rmtree("out", ignore_errors=True)
    status, printed = run(arguments)
    shards = {path: _contents(path) for path in printed.get("shards", [])}
    return {"status": status, "report": json.dumps(portable(printed, REPORTS[arguments])), "shards": shards}


def _contents(path):
    found = {}

    def note(name, member):
        # The format's version is followed by a token that differs in each run.
        attributes = {key: str(value).partition(":")[0] for key, value in member.attrs.items()}
        found[name] = str(attributes)
        if isinstance(member, h5py.Dataset):
            values = member[...]
            values = [np.asarray(row) for row in values] if values.dtype.hasobject else values
            found[name] += f" {member.dtype} {member.chunks} {member.compression} {member.shuffle} {digest(values)}"

    with h5py.File(path, "r") as file:
        file.visititems(note)
    return found


def key_paths(value, path=""):
    """Where each key lies in a report whose values depend on the machine."""
    if isinstance(value, dict):
        return {
            each for key, member in value.items() for each in {f"{path}/{key}"} | key_paths(member, f"{path}/{key}")
        }
    if isinstance(value, list):
        return {each for member in value for each in key_paths(member, f"{path}/*")}
    return set()


def compared_profile():
    shutil.copy(RELEASED / "profile.json", "before.json")
    return run(f"{PROFILE} --compare before.json")[1]


def devices_keys():
    """With each framework hidden from the command, since what it sees of them depends on the machine."""
    source = (
        "import importlib.util as util, sys; find = util.find_spec; "
        "util.find_spec = lambda name, *rest: None if name in ('torch', 'jax', 'tensorflow') else find(name, *rest); "
        "from tensorgen.cli.main import main; main(['devices', '--json'])"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = json.loads(subprocess.check_output([sys.executable, "-c", source], env=environment))
    return sorted(key_paths(printed | {"driver": None}))


def read_kept_shards(folder, name):
    samples = Samples(folder / name, *KEPT_SHARDS[name][1], num_workers=0)
    with contextlib.closing(Loader(samples, batch_size=1, shuffle=False, num_workers=0)) as loader:
        return {"ids": " ".join(samples.ids), "batches": digest(list(loader))}
