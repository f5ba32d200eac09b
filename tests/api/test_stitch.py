"""`Samples.stitch`, against whole arrays that NumPy builds from the same predictions."""

import numpy as np
import pytest

from support import loader_of, samples_of, write
from tensorgen import ConfigError, Field, Patches, Windows, ops

RNG = np.random.default_rng(0)
VOLUMES = {name: RNG.random(shape, "f4") for name, shape in {"a": (7, 9), "b": (2, 11), "c": (4, 5)}.items()}
SERIES = RNG.random((23, 2), "f4")


@pytest.fixture
def patches(tmp_path):
    for name, volume in VOLUMES.items():
        write(tmp_path / f"{name}.h5", raw=volume)
    return samples_of(tmp_path, "raw", layout=Patches((4, 5), (2, 3), pad=True))


def pairs_of(samples, model=lambda x: x, leaf=0, **arguments):
    with loader_of(samples, batch_size=4, **arguments) as loader:
        yield from ((ids, model(batch[leaf])) for ids, batch in loader.with_ids())


def assert_wholes(stitched, expected):
    found = list(stitched)
    assert sorted(id for id, _ in found) == sorted(expected)
    for id, whole in found:
        np.testing.assert_array_equal(whole, expected[id], strict=True)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        lambda x: x,
        lambda x: np.stack([x, -x, x], -1),
        lambda x: np.stack([x, -x, x], -3),
        lambda x: (x * 9).astype("u1"),
        lambda x: x > 0.5,
        lambda x: np.where(x > 0.5, x, -np.inf).astype("f8"),
    ],
)
def test_patches_give_back_their_volumes(patches, model, shuffle, caplog):
    stitched = patches.stitch(pairs_of(patches, model, shuffle=shuffle))
    assert_wholes(stitched, {name: model(volume) for name, volume in VOLUMES.items()})
    assert not caplog.records


def test_overlaps_are_averaged(patches):
    predictions = RNG.random((len(patches), 4, 5))
    sums, counts = np.zeros((2, 7, 9))
    for id, prediction in zip(patches.ids[:9], predictions, strict=False):
        row, column = map(int, id[2:].split(","))
        sums[row : row + 4, column : column + 5] += prediction
        counts[row : row + 4, column : column + 5] += 1
    for pair in (patches.ids, predictions), (np.array(patches.ids), list(predictions)):
        np.testing.assert_allclose(dict(patches.stitch(pair))["a"], sums / counts)


def test_a_volume_comes_before_the_next_is_asked_for(patches):
    asked = []
    pairs = ((asked.append(id) or [id], x[None]) for id, (x,) in zip(patches.ids, patches, strict=True))
    assert [(id, len(asked)) for id, _ in patches.stitch(pairs)] == [("a", 9), ("b", 12), ("c", 13)]


def test_too_many_unfinished_volumes_are_refused(patches, monkeypatch):
    monkeypatch.setattr("tensorgen.api.stitching.usable_memory", lambda: 2 * VOLUMES["a"].nbytes)
    assert_wholes(patches.stitch(pairs_of(patches)), VOLUMES)
    with pytest.raises(ConfigError, match="shuffle=False"):
        list(patches.stitch(pairs_of(patches, shuffle=True)))


def test_what_nothing_covers_is_never_zero_in_silence(patches, tmp_path, caplog):
    sparse = samples_of(tmp_path / "a.h5", "raw", layout=Patches((2, 9), 4))
    expected = np.where(np.isin(range(7), [2, 3])[:, None], np.float32("nan"), VOLUMES["a"])
    assert_wholes(sparse.stitch(pairs_of(sparse), fill=np.nan), {"a": expected})
    assert not caplog.records
    assert_wholes(sparse.stitch(pairs_of(sparse)), {"a": expected})
    assert "covers 18 of the voxels" in caplog.text
    with pytest.raises(ConfigError, match="fill="):
        list(sparse.stitch(pairs_of(sparse, lambda x: x.astype(int))))
    assert dict(sparse.stitch(pairs_of(sparse, lambda x: x.astype(int)), fill=-1))["a"].sum() == -18


def test_a_selection_is_complete_with_its_own_patches(patches, caplog):
    some = patches.select(ids=["c", "b"])
    assert_wholes(some.stitch(pairs_of(some)), {name: VOLUMES[name] for name in "bc"})
    assert not caplog.records
    skipping = patches.select([number for number in range(13) if number != 4])
    assert_wholes(patches.stitch(pairs_of(skipping)), VOLUMES)
    assert "no prediction for 1 of its 13" in caplog.text
    with pytest.raises(ConfigError, match="not in this selection"):
        list(some.stitch(pairs_of(patches)))


def test_channels_that_could_be_first_or_last_must_be_named(tmp_path):
    volume = RNG.random((5, 4, 3), "f4")
    path = write(tmp_path / "v.h5", grey=volume[..., 0], colour=volume)
    grey, colour = (samples_of(path, name, layout=Patches((3, 3, None))) for name in ("grey", "colour"))
    ids, x = colour.ids, np.stack([x for (x,) in colour])
    assert_wholes(colour.stitch((ids, x)), {"v": volume})
    assert_wholes(grey.stitch((ids, np.moveaxis(x, -1, 1)), channels="first"), {"v": np.moveaxis(volume, -1, 0)})
    with pytest.raises(ConfigError, match="channels='first'"):
        list(grey.stitch((ids, x)))


ONES = np.ones((2, 4, 5))


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ((["a:0,0", "a:0,0"], ONES), "came twice"),
        ((["c:0,0", "c:0,0"], ONES), "came twice"),
        ((["a:0,0", "a:0,1"], ONES), "has the id 'a:0,1'"),
        ((["a:0,0", "z"], ONES), "has the id 'z'"),
        ((["a:0,0"], ONES), "a row for each id"),
        ((["a:0,0", "a:0,3"], ONES[:, :3]), "a value for each voxel"),
        ((["a:0,0", "a:0,3"], ONES[:, 0, 0]), "a value for each voxel"),
        ((["a:0,0", "a:0,3"], (ONES.cumsum(0)).astype(int)), "argmax"),
        ((["a:0,0", "a:0,3"], {"mask": ONES}), "one of the model's outputs"),
        ((["a:0,0", "a:0,3"], ONES.astype(str)), "must be numbers"),
        ((["a:0,0", "a:0,3"], np.ma.masked_equal(ONES, 1)), "masked"),
        ([(["a:0,0"], ONES[:1]), (["a:0,3"], ONES[:1, None])], "one shape and type"),
        ([ONES, ONES], "takes pairs"),
        (3, "takes pairs"),
    ],
)
def test_wrong_pairs_are_refused(patches, pairs, message):
    with pytest.raises(ConfigError, match=message):
        list(patches.stitch(pairs))


def test_wrong_arguments_are_refused_at_once(patches, tmp_path):
    transposed = samples_of(tmp_path / "a.h5", Field("raw", ops=ops.Transpose((1, 0))), layout=Patches((4, 4)))
    for samples, arguments, message in [
        (patches, {"channels": 1}, "channels must"),
        (patches, {"fill": "x"}, "fill must"),
        (patches, {"offsets": 1}, "are patches"),
        (transposed, {}, "Transpose them back"),
        (samples_of(tmp_path / "a.h5", "raw", layout="rows"), {}, "patches or windows"),
        (samples_of(tmp_path / "a.h5", "raw", layout=Windows(2)), {"offsets": [1, 1]}, "several that differ"),
        (type(patches).mix([patches, patches]), {}, "cannot stitch"),
    ]:
        with pytest.raises(ConfigError, match=message):
            samples.stitch([], **arguments)


@pytest.mark.parametrize("part", [np.s_[:, ::-1], np.s_[..., ::-1], np.s_[0, [1, 0, 2, 3]]], ids=str)
@pytest.mark.parametrize("decode", [None, np.negative])
def test_a_part_that_reorders_voxels_is_refused(tmp_path, part, decode):
    path = write(tmp_path / "a.h5", raw=np.stack([VOLUMES["a"]] * 2))
    samples = samples_of(path, Field("raw", part=part, decode=decode), layout=Patches((None, 4, 5)))
    with pytest.raises(ConfigError, match="reverses or reorders"):
        samples.stitch([])


def test_a_part_may_reorder_channels(tmp_path):
    volume = np.stack([VOLUMES["a"], -VOLUMES["a"]], -1)
    path = write(tmp_path / "a.h5", raw=volume)
    samples = samples_of(path, Field("raw", part=np.s_[..., ::-1]), layout=Patches((4, 5, None)))
    assert_wholes(samples.stitch(pairs_of(samples)), {"a": volume[..., ::-1]})


def episodes_of(kind, folder):
    """The arguments of `Windows` for one kind of episode, and the whole arrays that it has."""
    parts = np.split(SERIES, [9, 11])
    if kind == "lengths":
        write(folder / "run.h5", x=SERIES, n=[9, 2, 12])
        return {"lengths": "n"}, {f"run/{number}": part for number, part in enumerate(parts)}
    if kind == "axis":
        write(folder / "run.h5", x=SERIES[:21].reshape(3, 7, 2))
        return {"axis": 1}, {f"run/{number}": part for number, part in enumerate(np.split(SERIES[:21], 3))}
    wholes = dict(zip("abc", parts, strict=True))
    if kind == "within":
        write(folder / "run.h5", **{f"data/{name}/x": part for name, part in wholes.items()})
        return {"within": "/data"}, wholes
    for name, part in wholes.items():
        write(folder / f"{name}.h5", x=part)
    return {"across_files": kind == "across_files"}, wholes


@pytest.mark.parametrize("pad", [True, "edge"])
@pytest.mark.parametrize("kind", ["files", "within", "lengths", "axis", "across_files"])
def test_windows_give_back_their_episodes(tmp_path, kind, pad, caplog):
    arguments, wholes = episodes_of(kind, tmp_path)
    windows = samples_of(tmp_path, "x", layout=Windows(5, 3, pad=pad, **arguments))
    assert_wholes(windows.stitch(pairs_of(windows, shuffle=True)), wholes)
    channels_first = windows.stitch(pairs_of(windows, lambda x: x.swapaxes(1, 2)))
    assert_wholes(channels_first, {name: whole.T for name, whole in wholes.items()})
    assert not caplog.records


@pytest.mark.parametrize("offsets", [3, range(3, 6), [-1, 4]], ids=str)
def test_predictions_go_to_the_rows_of_the_outputs(tmp_path, offsets):
    arguments, _ = episodes_of("across_files", tmp_path)
    windows = samples_of(tmp_path, "x", Field("x", offsets=offsets), Windows(3, **arguments))
    expected = SERIES.copy()
    expected[: max(np.min(offsets), 0)] = np.nan
    stitched = dict(windows.stitch(pairs_of(windows, leaf=1), fill=np.nan))
    np.testing.assert_array_equal(np.concatenate([stitched[name] for name in "abc"]), expected)


def test_rows_that_cannot_be_told_must_be_named(tmp_path):
    path = write(tmp_path / "a.h5", x=SERIES)
    for outputs in None, [Field("x", offsets=4), Field("x", offsets=5)]:
        windows = samples_of(path, "x", outputs, Windows(4, pad=True))
        with pytest.raises(ConfigError, match="offsets="):
            list(windows.stitch(pairs_of(windows, lambda x: x[:, 0])))
        assert_wholes(windows.stitch(pairs_of(windows, lambda x: x[:, 0]), offsets=0), {"a": SERIES})


@pytest.mark.slow
def test_tensors_of_pytorch_and_jax(patches):
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    for model in (
        lambda x: torch.tensor(x, requires_grad=True).bfloat16(),
        lambda x: jnp.asarray(x, jnp.bfloat16),
        jnp.asarray,
    ):
        for name, whole in patches.stitch(pairs_of(patches, model)):
            assert whole.dtype == np.float32
            np.testing.assert_allclose(whole, VOLUMES[name], atol=0.01)


@pytest.mark.parametrize("augment", [True, False])
def test_flipped_patches_draw_one_warning(patches, tmp_path, caplog, augment):
    flipped = samples_of(tmp_path / "a.h5", Field("raw", ops=ops.RandomFlip(0)), layout=Patches((4, 5), (1, 2)))
    list(flipped.stitch(pairs_of(flipped, augment=augment)))
    list(patches.stitch(pairs_of(patches, augment=augment)))
    assert caplog.text.count("cannot undo a flip") == augment
