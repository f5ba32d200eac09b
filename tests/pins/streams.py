"""The pinned streams: for each case its ids, its batches and its saved states. Paths are below the working folder."""

import itertools
import json
import random

import numpy as np

from pins.data import KINDS, STORAGES
from pins.digests import digest
from tensorgen import Field, Groups, Loader, Patches, Samples, Windows, mixup, siamese_pairs

#: Room for twice 24 samples of `x`, so that chunks of many rows are shuffled a few at a time.
SMALL_BUFFER = 2 * 24 * 96


def _draws(rng):
    return np.float32(rng.random() + np.random.random() + random.random())


def _global_draws():
    return np.array([np.random.random(), random.random()])


def noisy(value, rng):
    """As a `transform` or a `batch_transform`."""
    return value[0] + _draws(rng), *value[1:]


def jitter(tensor, rng):
    return tensor + _draws(rng)


def refuses_sevens(sample, rng):
    if sample[1] % 7 == 3:
        raise ValueError("a seven")
    return noisy(sample, rng)


def reads_with_draws(group):
    return _global_draws() + group["y"][()]


def reads_row_with_draws(file, row):
    return _global_draws() + file["y"][row]


def validates_by_chance(value):
    return _global_draws().sum() > 0.4


def samples(paths, inputs="x", outputs="y", **arguments):
    return Samples(paths, inputs, outputs, num_workers=0, **arguments)


def rows(storage="gzip_blocks", inputs="x", outputs="y", **arguments):
    return samples(storage, inputs, outputs, layout="rows", **arguments)


def cohort(inputs="ecg", outputs="y", **arguments):
    return samples("cohort", inputs, outputs, layout="files", **arguments)


def windows(path, inputs="x", outputs="step", length=3, **layout):
    return samples(path, inputs, outputs, layout=Windows(length, within="/data", **layout))


def patches(path, **layout):
    return samples(path, "raw", "mask", layout=Patches((4, 6, 5), **layout))


def faulty(inputs="x"):
    return samples(["faulty/s0.h5", "faulty/s1.h5", "faulty/s3.h5", "faulty/s5.h5"], inputs, on_error="skip")


def two_sources(**arguments):
    return Samples.mix([rows().select(slice(70)), rows("contiguous").select(slice(90, None))], **arguments)


def standardized(how, **arguments):
    return rows(inputs=Field("x", standardize=how, **arguments))


#: By name: what makes the samples, and the loader's arguments.
CASES = {}


def case(name, make, **arguments):
    assert name not in CASES
    CASES[name] = make, {"batch_size": 8, "seed": 7, "shuffle_buffer": SMALL_BUFFER} | arguments


def case_on_ranks(name, make, **arguments):
    case(name, make, **arguments)
    for rank, world_size in (0, 2), (1, 2), (2, 3):
        case(f"{name}, rank {rank} of {world_size}", make, rank=rank, world_size=world_size, **arguments)


for storage in STORAGES:
    case_on_ranks(f"storage: {storage}", lambda storage=storage: rows(storage))
for storage in "contiguous", "gzip_blocks":
    case_on_ranks(f"unshuffled: {storage}", lambda storage=storage: rows(storage), shuffle=False)
    case_on_ranks(f"drop_last: {storage}", lambda storage=storage: rows(storage), drop_last=True)
    case(f"part: {storage}", lambda storage=storage: rows(storage, Field("x", part=np.s_[1:, [4, 0, 1]])))
case_on_ranks("buffer: default", rows, shuffle_buffer="1GiB")
case_on_ranks("buffer: twice the data", rows, shuffle_buffer=2 * 100 * 96)
case("buffer: with a cache", rows, cache_size=5000)
case("seed: large", rows, seed=2**70 + 1)
case_on_ranks("rows: long", lambda: rows("long.h5"), batch_size=2000)
case("rows: a later axis", lambda: rows("contiguous", Field("across", axis=1)))
case("rows: nested", lambda: rows(inputs={"b": "x", "a": [Field(attribute="site"), "kind"]}, sample_weight="patient"))
case("rows: stored ids", lambda: rows(id="y"))
case("rows: classes", lambda: rows(outputs=[Field("kind", classes=3), Field("y", bins=[20, 60], one_hot=False)]))

case_on_ranks("files", cohort, batch_size=2)
case("files: padded", lambda: cohort([Field("beats", shape=(None, 2), pad=-1), Field("beats", shape=(5, 2)).mask()]))
case("files: names", lambda: cohort([Field(filename=True), Field(attribute="sex", classes=["F", "M"])]), batch_size=3)
case(
    "files: a table",
    lambda: cohort(outputs=Field(table="labels.csv", column="rhythm", classes=KINDS), on_error="skip"),
    batch_size=3,
)
case(
    "lines of a table",
    lambda: Samples.from_table(
        {"file": ["s2.h5", "s0.h5", "s1.h5"] * 4, "dataset": ["x"] * 12, "row": range(20, 8, -1)},
        folder="gzip_blocks",
        num_workers=0,
    ),
    batch_size=3,
)
case_on_ranks(
    "groups",
    lambda: samples("episodes.h5", Field("x", shape=(None, 4, 6)), "success", layout=Groups("/data")),
    batch_size=1,
)
for path in "episodes.h5", "gzip_episodes.h5":
    case_on_ranks(f"windows: {path}", lambda path=path: windows(path))
    case(f"windows: {path}, strided", lambda path=path: windows(path, stride=2))
    for pad in True, "edge":
        case(
            f"windows: {path}, pad={pad}",
            lambda path=path, pad=pad: windows(
                path, Field("x", offsets=[-2, 0]), [Field("step", offsets=range(4)).mask(), "success"], 1, pad=pad
            ),
        )
case("windows: files", lambda: samples("gzip_blocks", layout=Windows(4, stride=3)))
for path in "volumes", "gzip_volumes":
    case_on_ranks(f"patches: {path}", lambda path=path: patches(path), batch_size=4)
    case(f"patches: {path}, strided", lambda path=path: patches(path, stride=(2, 3, 4)))
case("sequences", lambda: rows("sequences.h5", [Field("tokens", shape=(None,)), Field("tokens").lengths()]))
case("text", lambda: rows("sequences.h5", "name"), batch_size=1)
case("members", lambda: rows("sequences.h5", [Field("jets", member=["pt", "eta"]), Field("jets", member="charge")]))

case_on_ranks("select: a mask", lambda: rows().select(np.arange(100) % 5 != 2))
case("select: a slice", lambda: rows().select(slice(10, 90, 3)))
case("select: indices", lambda: rows().select(np.arange(45) * 37 % 100))
case("select: indices, unshuffled", lambda: rows("contiguous").select(np.arange(45) * 37 % 100), shuffle=False)
case("select: ids", lambda: cohort().select(ids=["1007", "1002", "1011", "1000"]), batch_size=1, shuffle=False)
case("select: windows", lambda: windows("gzip_episodes.h5").select(np.arange(45) % 4 != 1))

for part in 0, 1:
    for name, how in {
        "plain": {},
        "seeded": {"seed": 3},
        "by": {"by": "patient"},
        "stratified": {"stratify": "kind"},
        "by and stratified": {"by": "patient", "stratify": "kind"},
        "stable": {"stable": True},
        "by and stable": {"by": "patient", "stable": True},
    }.items():
        case(f"split: {name}, part {part}", lambda how=how, part=part: rows().split([0.7, 0.3], **how)[part])
    case(f"split: windows, part {part}", lambda part=part: windows("gzip_episodes.h5").split([0.6, 0.4])[part])
    case(f"split: patches, part {part}", lambda part=part: patches("volumes").split([0.6, 0.4])[part], batch_size=2)
    case(f"split: standardized, part {part}", lambda part=part: standardized("channels").split([0.7, 0.3])[part])
case("split: a list", lambda: cohort().split([0.7, 0.3, ["1003", "1009"]])[0], batch_size=2)

case_on_ranks("mix", two_sources)
case("mix: weighted", lambda: two_sources(weights=[3, 1], length=50))
case("mix: unshuffled", two_sources, shuffle=False)
case("mix: with a transform", two_sources, transform=noisy)
case("mix: of a mix", lambda: Samples.mix([two_sources(), rows("lzf_rows")], [1, 2], 60))
case_on_ranks("balanced", lambda: rows().balanced("kind"))

for policy in "skip", "replace":
    case(f"on_error={policy}: damage", faulty, on_error=policy)
    case(f"on_error={policy}: a transform", rows, on_error=policy, transform=refuses_sevens, max_errors=None)
    case(
        f"on_error={policy}: a mix, on a rank",
        two_sources,
        on_error=policy,
        transform=refuses_sevens,
        max_errors=None,
        rank=1,
        world_size=2,
    )
    case(
        f"on_error={policy}: validate",
        lambda: rows(inputs=["kind", Field("x", validate=validates_by_chance)]),
        on_error=policy,
        max_errors=None,
    )

for how in True, "channels", "channels_first", "sample":
    case(f"standardize={how}", lambda how=how: standardized(how))
case("standardize: given", lambda: standardized((1.5, 3.0), dtype="float16"))
case("standardize: integers", lambda: rows(outputs=Field("y", standardize=True, sentinel=7, missing=0)))
case("standardize: long", lambda: rows("long.h5", Field("x", standardize=True)), batch_size=2000)
case("standardize: padded", lambda: cohort(Field("beats", shape=(5, 2), standardize="channels")), batch_size=3)

case_on_ranks("transform", rows, transform=noisy)
case_on_ranks("batch_transform", rows, batch_transform=noisy)
case("transform: windows", lambda: windows("episodes.h5"), transform=noisy)
case("augment", lambda: rows(inputs=[Field("x", augment=jitter), Field("x", augment=[jitter, jitter])]), augment=True)
case("augment: off", lambda: rows(inputs=Field("x", augment=jitter)), augment=False)
case("read: files", lambda: cohort(["ecg", Field(read=reads_with_draws)]), batch_size=3)
case("read: rows", lambda: rows(inputs=[Field(read=reads_row_with_draws), "x", Field(read=reads_row_with_draws)]))
case(
    "read: cached",
    lambda: cohort(["ecg", Field(read=reads_with_draws, shape=(2,), dtype="float64", cache=True)]),
    batch_size=3,
    cache_size="1MiB",
)
case("mixup", lambda: rows(outputs=Field("kind", classes=3)), batch_transform=mixup(0.4))
case("siamese_pairs", lambda: rows(outputs="kind"), batch_transform=siamese_pairs())


def loader_for(name, num_workers=0):
    make, arguments = CASES[name]
    return Loader(make(), num_workers=num_workers, **arguments)


def stream(name, num_workers=0):
    """Two epochs, with the state one batch into the second."""
    make, arguments = CASES[name]
    chosen = make()
    with Loader(chosen, num_workers=num_workers, **arguments) as loader:
        first = list(loader.with_ids())
        counts = [loader.stats.samples, loader.stats.batches, loader.stats.skipped, loader.stats.repeated]
        epoch = loader.with_ids()
        second = list(itertools.islice(epoch, 1))
        state = json.dumps(loader.state_dict())
        rest = list(epoch)
    return {
        "sample_ids": digest(chosen.ids),
        "figures": json.dumps(chosen.figures),
        "first_ids": " ".join(first[0][0][:8]),
        "ids": [digest([ids for ids, _ in batches]) for batches in (first, second + rest)],
        "batches": [digest([batch for _, batch in batches]) for batches in (first, second + rest)],
        "counts": counts,
        "state": state,
        "after_state": digest(rest),
    }
