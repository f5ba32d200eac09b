"""`Samples` by its indices, against a loader's batches of one, and in PyTorch's own `DataLoader`."""

import os
import pickle

import h5py
import numpy as np
import pytest

from support import STORAGES, damage_chunk, loader_of, ragged, run_script, samples_of, write, write_shards, x_of
from tensorgen import ConfigError, DataError, Field, Groups, Patches, Samples, Windows, ops
from tensorgen.codecs.registry import ChunkDecoder
from tensorgen.util.tree import keyed_leaves


def assert_as_loaded(samples):
    """Each way to ask gives the types and the values of an unshuffled loader."""
    with loader_of(samples, batch_size=1, augment=False) as loader:
        expected = [{key: leaf[0, ...].copy() for key, leaf in keyed_leaves(batch)} for batch in loader]
    many = np.random.default_rng(0).integers(-len(samples), len(samples), 70)
    for indices, found in [
        (many, samples.__getitems__(many)),
        (many[:3], samples.__getitems__(many[:3].tolist())),
        (range(len(samples)), list(samples)),
    ]:
        for index, sample in zip(indices, found, strict=True):
            leaves = dict(keyed_leaves(sample))
            assert leaves.keys() == expected[index].keys()
            for key, leaf in leaves.items():
                is_string = isinstance(leaf, str | bytes)
                np.testing.assert_array_equal(leaf, expected[index][key], strict=not is_string)
                assert is_string or leaf.flags.writeable


@pytest.mark.parametrize("storage", STORAGES)
def test_rows_and_windows_in_each_storage(tmp_path, storage):
    paths = write_shards(tmp_path, (21, 9), **STORAGES[storage])
    assert_as_loaded(samples_of(paths, {"x": "x", "again": "x"}, "y"))
    assert_as_loaded(samples_of(paths, "x", Field("y", offsets=-1), Windows(5, 2)))


def test_other_fields_layouts_and_selections(tmp_path):
    paths = write_shards(tmp_path, (12, 9), compression="gzip")
    rows = samples_of(paths, Field("x", standardize=True), Field("y", classes=99))
    path = write(
        tmp_path / "other.h5",
        big=x_of(np.arange(5)).astype(">f4"),
        flag=np.arange(5) > 2,
        name=np.array([b"a", b"bb", b"", b"c", b"d"]),
        text=np.array(["a", "bb", "", "c", "é"], h5py.string_dtype()),
        tokens=ragged([np.arange(size) for size in (3, 1, 0, 4, 2)]),
        **{f"groups/{size}/x": np.ones((size, 900)) * size for size in (2, 3)},
        **{f"groups/{size}/y": size for size in (2, 3)},
    )
    for samples in (
        rows,
        rows.select([7, 20, 3, 11]),
        Samples.mix([samples_of(path, "x", "y") for path in paths], weights=[3, 1]),
        samples_of(paths, "x", "y").select([7, 20, 3]),
        samples_of(paths, "x", layout=Windows(4, 3, pad=True, across_files=True)),
        samples_of(paths, "x", layout=Patches((10, 3, 3), pad=True)),
        samples_of(paths, Field(read=lambda file, row: file["x"][row] + np.random.random()), "y"),
        samples_of(path, ["big", "flag", "name", Field("flag", axis=None)], layout="rows"),
        samples_of(path, ["text", Field("tokens", shape=(None,))], layout="rows"),
        samples_of(path, Field("x", shape=(None, 900)), "y", Groups("/groups")),
        samples_of(path, "y", layout=Groups("/groups")),
        samples_of(path, "groups/2/x", "groups/2/y", "files"),
    ):
        assert_as_loaded(samples)


@pytest.mark.parametrize("count", [1, 70])
def test_a_chunk_is_decoded_once_for_all_its_rows(tmp_path, monkeypatch, count):
    samples = samples_of(write_shards(tmp_path, (140,), chunks=(140, 2, 6), compression="gzip"), "x")
    decoded, decode = [], ChunkDecoder.decode
    monkeypatch.setattr(ChunkDecoder, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))
    for first in range(0, 140, count):
        samples.__getitems__(range(first, first + count))
    assert len(decoded) == 2


@pytest.mark.parametrize("count", [1, 70])
def test_faults_name_their_sample(tmp_path, count):
    first, second = write_shards(tmp_path, (8, 8), chunks=(1, 4, 6), compression="gzip")
    damage_chunk(first, "x", (3, 0, 0))
    samples = samples_of([first, second], "x", "y")
    with pytest.raises(DataError, match=":3"):
        samples.__getitems__([3] * count)
    assert samples.__getitems__([9] * count)[0][1] == 9
    with h5py.File(second, "r+") as file:
        file["y"][1] = 77
    os.utime(second, (1, 1))
    with pytest.raises(DataError, match="changed"):
        samples.__getitems__([9] * count)
    with pytest.raises(IndexError, match="no sample 16"):
        samples.__getitems__([0, 16])
    with pytest.raises(ConfigError, match="whole number"):
        samples.__getitems__([0.5])
    assert samples.__getitems__([]) == []


def test_what_indices_cannot_give_is_said_once(shards, caplog):
    flipped, plain = samples_of(shards, Field("x", ops=ops.RandomFlip(0)), "y"), samples_of(shards, "x", "y")
    np.testing.assert_array_equal(flipped[5][0], plain.__getitems__([5])[0][0])
    assert not caplog.records
    for samples, words in (flipped, "not augmented"), (Samples.mix([plain], length=10), "first epoch"):
        for _ in range(2):
            samples.__getitems__([1, 2])
        pickle.loads(pickle.dumps(samples)).__getitems__([1])
        assert caplog.text.count(words) == 1


@pytest.mark.slow
def test_in_a_data_loader(shards, tmp_path):
    pytest.importorskip("torch")
    out, err = run_script(
        tmp_path,
        """
        import torch
        from torch.utils import data
        from tensorgen import Field, Samples, ops

        if __name__ == "__main__":
            for context, epochs in (None, 1), ("fork", 2), ("spawn", 1):
                fields = {"x": Field("x", ops=ops.RandomFlip(0)), "file": Field(filename=True)}
                samples = Samples("shards", fields, "y", num_workers=0)
                expected = {int(y): x["x"] for x, y in samples}
                train, valid = data.random_split(samples, [0.8, 0.2])
                workers = {"num_workers": 2, "multiprocessing_context": context} if context else {}
                loader = data.DataLoader(train, 32, sampler=data.RandomSampler(train), **workers)
                for _ in range(epochs):
                    seen = [int(y) for _, y in valid]
                    for inputs, labels in loader:
                        assert all((x.numpy() == expected[int(y)]).all() for x, y in zip(inputs["x"], labels))
                        assert all(isinstance(name, str) for name in inputs["file"])
                        seen += labels.tolist()
                    print(sorted(seen) == list(range(100)))
        """,
    )
    assert (out.split(), err.count("not augmented")) == (["True"] * 4, 3)
