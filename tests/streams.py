"""Recipes that between them use every part of a batch, for comparing local, served and Dask streams.

They read the files that `write_all` has put in the working directory.
"""

import dataclasses

import numpy as np

from support import SMALL_BUFFER, STORAGES, damage_chunk, noisy, write, write_episodes, write_shards
from tensorgen import Field, Loader, Samples, Windows, mixup, predict
from tensorgen.util.tree import keyed_leaves

RECORD = np.dtype([("a", "u1"), ("b", "f8", (2,))], align=True)


def write_all(folder):
    write_shards(folder / "rows")
    write_shards(folder / "blocks", **STORAGES["blocks"])
    damaged = write_shards(folder / "damaged", **STORAGES["row chunks"])
    damage_chunk(damaged[1], "x", (5, 0, 0))
    (folder / "damaged" / "s9.h5").write_text("no HDF5")
    write_episodes(folder / "episodes.h5", (19, 14, 24), chunks=(4, 4, 6), compression="gzip")
    for n in range(12):
        record = np.zeros((), RECORD)
        record["a"], record["b"] = n, (n, -n)
        write(folder / "cohort" / f"{n}.h5", trace=np.arange(n + 1.0), note=f"né {n}", record=record, flag=n % 2 == 0)
    (folder / "labels.csv").write_text(
        "id,rhythm\n" + "".join(f"{n},{'af' if n % 3 else 'sinus'}\n" for n in range(11))
    )


def rows(**choice):
    return Loader("rows", **choice)


def windows(**choice):
    floats = Field("y", dtype="float32")
    return Loader(
        "blocks", "x", floats, shuffle_buffer=SMALL_BUFFER, transform=noisy, batch_transform=mixup(), **choice
    )


def resident(**choice):
    return Loader("blocks", **choice)


def mixed(**choice):
    sources = [Samples(name, num_workers=0) for name in ("rows", "blocks")]
    return Loader(Samples.mix(sources, [0.3, 0.7], length=90), shuffle_buffer=2 * SMALL_BUFFER, **choice)


def drawn(**choice):
    samples = Samples("blocks", num_workers=0).draw(70, np.arange(100) % 3 * np.where(np.arange(100) < 8, 20, 1))
    return Loader(samples, shuffle_buffer=SMALL_BUFFER, transform=noisy, **choice)


def episodes(**choice):
    layout = Windows(3, within="/data")
    masked = Field("x", where="step", standardize="file")  # It rules out the first step.
    inputs = Field("x", standardize=True), masked, Field("x", offsets=2, standardize=masked)
    return Loader("episodes.h5", inputs, "step", layout=layout, shuffle_buffer=3000, **choice)


def cohort(**choice):
    drawn = Field(read=lambda group: np.random.rand(2), shape=(2,), dtype="float64", cache=True)
    inputs = {"trace": Field("trace", shape=(None,), pad=np.nan), "note": "note", 3: ("record", "flag", drawn)}
    label = Field(table="labels.csv", column="rhythm", classes=["sinus", "af"])
    return Loader("cohort", inputs, label, layout="files", on_error="skip", cache_size="1MB", **choice)


def damaged(**choice):
    return Loader("damaged", on_error="replace", **choice)


def collated(**choice):
    def collate(samples):
        x, y = map(np.array, zip(*samples, strict=True))
        return {"x": x + np.random.random(), "negated": -y}, y

    by = Field("x", part=np.s_[0, 0])
    return Loader("blocks", shuffle_buffer=2 * SMALL_BUFFER, bucket_by=by, collate_fn=collate, **choice)


def bucketed_draw(**choice):
    samples = Samples("blocks", num_workers=0).draw(70, 1 + np.arange(100) % 3)
    return Loader(samples, shuffle_buffer=2 * SMALL_BUFFER, bucket_by="y", **choice)


ALL = rows, windows, resident, mixed, drawn, episodes, cohort, damaged, collated, bucketed_draw


class Counting:
    def predict_on_batch(self, x):
        return np.arange(len(next(keyed_leaves(x))[1]))


def contents(batch):
    assert all(leaf.flags.writeable and leaf.flags.aligned for _, leaf in keyed_leaves(batch))
    # The bytes between a record's members are nobody's.
    return [
        (key, leaf.dtype, leaf.shape, repr(leaf.tolist()) if leaf.dtype.names else leaf.tobytes())
        for key, leaf in keyed_leaves(batch)
    ]


def everything(loader):
    """All that a loader gives through its whole interface, in a form to compare."""
    with loader:
        found = {"length": len(loader), "name": repr(loader), "first": [contents(batch) for batch in loader]}
        found["second"] = [(ids, contents(batch)) for ids, batch in loader.with_ids()]
        varying = dict.fromkeys(["seconds", "wait_seconds", "work_seconds", "bytes_read", "chunks_decoded"])
        found["stats"] = repr(dataclasses.replace(loader.stats, **varying))
        begun = iter(loader)
        found["begun"] = contents(next(begun)), loader.state_dict(), contents(loader.batch(-1, 7))
        found["rest"] = [contents(batch) for batch in begun]
        ids, whole = loader.arrays()
        found["whole"] = ids, contents(whole)
        predictions = predict(Counting(), loader, targets=True)
        found["predicted"] = predictions[0], np.ma.getmaskarray(predictions[2]).tolist(), predictions.failed
        loader.load_state_dict(found["begun"][1])
        assert [contents(batch) for batch in loader] == found["rest"]
    return found
