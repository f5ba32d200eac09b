"""Record the pinned values from a commit: `python tests/pins/record.py 9c563a6`.

It is for adding a case. Values that are recorded already must come out the same, and files that were kept stay.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent


def main(commit):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "tensorgen", "workers"], cwd=TESTS.parent)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        sys.path[:1] = [folder, f"{folder}/workers", str(TESTS)]
        os.environ["TENSORGEN_CACHE"] = f"{folder}/cache"
        os.mkdir(f"{folder}/data")
        os.chdir(f"{folder}/data")
        import tensorgen

        assert tensorgen.__file__.startswith(folder)
        record_all()


def record_all():
    from pins import commands, data, streams, wire
    from pins.digests import RELEASED

    def save(name, values):
        text = json.dumps(values, indent=1, ensure_ascii=False)
        (RELEASED / f"{name}.json").write_text(f"{text}\n", encoding="utf-8")

    data.write_all(".")
    RELEASED.mkdir(exist_ok=True)
    save("streams", {name: streams.stream(name) for name in streams.CASES})
    save("reports", {arguments: commands.report(arguments) for arguments in commands.REPORTS})

    if not (RELEASED / "profile.json").exists():
        save("profile", commands.run(commands.PROFILE)[1])
    compared = commands.compared_profile()
    save("report_keys", {"profile": sorted(commands.key_paths(compared)), "devices": commands.devices_keys()})

    for name, (arguments, _) in commands.KEPT_SHARDS.items():
        if not (RELEASED / name).exists():
            commands.run(f"{arguments} --output {RELEASED / name}")
    save("kept_shards", {name: commands.read_kept_shards(RELEASED, name) for name in commands.KEPT_SHARDS})

    if not (RELEASED / "server.key").exists():
        with wire.serving("rows"):  # It makes the pair.
            for name in "server.key", "server.key.client":
                shutil.copy(name, RELEASED)
    wire.copy_keys(".")
    answers = {recipe: wire.answers(recipe) for recipe in wire.RECIPES}
    save("answers", answers)
    save("clients", {recipe: wire.client(recorded) for recipe, recorded in answers.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
