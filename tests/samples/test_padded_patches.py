"""Patches of volumes that are too small, and of a group's children, against what NumPy pads and cuts."""

import h5py
import numpy as np
import pytest

from support import by_id, loader_of, samples_of, write
from tensorgen import ConfigError, DataError, Field, Patches, ops

PATCH = 4, 5, 6
SHAPES = {"deep": (7, 9, 6), "flat": (2, 9, 8), "tiny": (1, 3, 2)}
PADDED = Patches(PATCH, 3, pad=True)
VOLUMES = {name: np.arange(1, np.prod(shape) + 1, dtype="f4").reshape(shape) for name, shape in SHAPES.items()}


def expected(id, fill=0, change=lambda volume: volume):
    name, corner = id.split(":")
    volume = np.pad(change(VOLUMES[name]), [(0, size) for size in PATCH], constant_values=fill)
    return volume[tuple(slice(int(at), int(at) + size) for at, size in zip(corner.split(","), PATCH, strict=True))]


def write_volumes(folder, **options):
    for name, volume in VOLUMES.items():
        with h5py.File(folder / f"{name}.h5", "w") as file:
            datasets = {"raw": volume, "label": volume.astype("i4") % 3, "two": np.stack([volume, -volume])}
            for key, values in datasets.items():
                file.create_dataset(key, data=values, **options)
    return folder


@pytest.mark.parametrize("options", [{}, {"chunks": True}, {"compression": "gzip"}, {"scaleoffset": 0}], ids=str)
def test_a_small_volume_is_padded_and_masked(tmp_path, options):
    raw = Field("raw", pad=-7)
    fields = ["raw", raw, raw.mask(3), raw.lengths(), Field("label", classes=3, one_hot=False, pad=-100), "two"]
    found = by_id(loader_of(write_volumes(tmp_path, **options), fields, layout=PADDED, batch_size=5))
    assert len(found) == 2 * 3 + 3 * 2 + 1
    for id, (zeros, filled, mask, length, label, two) in found.items():
        np.testing.assert_array_equal(zeros, expected(id))
        np.testing.assert_array_equal(filled, expected(id, -7))
        np.testing.assert_array_equal(mask, expected(id) > 0)
        np.testing.assert_array_equal(label, expected(id, -100, lambda volume: volume % 3))
        np.testing.assert_array_equal(two, [expected(id), -expected(id)])
        assert length == min(SHAPES[id[:4]][0], 4)


@pytest.mark.parametrize(
    ("field", "change"),
    [
        (Field("raw", part=np.s_[::-1, 4, [5, 0]]), lambda patch: patch[::-1, 4][:, [5, 0]]),
        (Field("two", part=0), lambda patch: patch),
        (Field(["raw", "raw"]), lambda patch: np.stack([patch, patch], -1)),
        (Field("raw", decode=lambda patch: 2 * patch[None]), lambda patch: 2 * patch[None]),
        (Field("raw", decode=np.negative, part=np.s_[1:]), lambda patch: -patch[1:]),
        (Field("raw", where="label", missing=0, part=np.s_[1:]), lambda patch: (patch * (patch % 3 > 0))[1:]),
        (Field("raw", ops=[ops.Transpose((2, 0, 1)), ops.CenterCrop((4,))]), lambda p: p.transpose(2, 0, 1)[1:5]),
        (Field("raw", shape=(3, 5, 7)), lambda patch: np.pad(patch[:3], [(0, 0), (0, 0), (0, 1)])),
    ],
)
def test_padding_follows_each_step(tmp_path, field, change):
    found = by_id(loader_of(write_volumes(tmp_path), [field, "label"], layout=PADDED, batch_size=5))
    for id, (values, _) in found.items():
        np.testing.assert_array_equal(values, change(expected(id)))


def test_padding_is_flipped_with_its_patch(tmp_path):
    raw = Field("raw", ops=ops.RandomFlip(0))
    found = by_id(
        loader_of(write_volumes(tmp_path), [raw, raw.mask(3)], layout=Patches(PATCH, 1, pad=True), augment=True)
    )
    assert {bool(mask[0].any()) for id, (_, mask) in found.items() if "flat" in id} == {False, True}
    for id, (values, mask) in found.items():
        assert np.array_equal(values, expected(id)) or np.array_equal(values, expected(id)[::-1])
        np.testing.assert_array_equal(mask, values > 0)


def test_padding_stays_out_of_figures(tmp_path):
    fields = {"all": Field("raw", standardize=True), "own": Field("raw", standardize="sample")}
    samples = samples_of(write_volumes(tmp_path), fields, layout=PADDED)
    real = np.concatenate([expected(id)[expected(id) > 0] for id in samples.ids])
    np.testing.assert_allclose(samples.figures["all"], [real.mean(), real.std()], rtol=1e-5)
    own, tiny = samples[-1][0]["own"], VOLUMES["tiny"]
    np.testing.assert_allclose(own, expected("tiny:0,0,0", 0, lambda _: (tiny - tiny.mean()) / tiny.std()), atol=1e-6)
    assert samples.select(ids=["flat:0,3,2"]).values("label").shape == (1, *PATCH)


def test_refusals_name_the_cure(tmp_path):
    write_volumes(tmp_path)
    with pytest.raises(DataError, match=r"\(2, 9, 8\).*pad=True"):
        samples_of(tmp_path, "raw", layout=Patches(PATCH))
    with pytest.raises(DataError, match="change it in a transform"):
        samples_of(tmp_path, Field("raw", decode=np.ravel), layout=PADDED)[-1]
    with pytest.raises(DataError, match=r"\(0, 9, 9\)"):
        samples_of(write(tmp_path / "empty.h5", raw=np.zeros((0, 9, 9))), "raw", layout=PADDED)
    for arguments in {"pad": "edge"}, {"within": 3}:
        with pytest.raises(ConfigError, match=next(iter(arguments))):
            Patches(PATCH, **arguments)


def test_volumes_may_be_the_children_of_a_group(tmp_path):
    path = write(tmp_path / "all.h5", **{f"scans/{name}/raw": volume for name, volume in VOLUMES.items()})
    bare = write(tmp_path / "bare.h5", **VOLUMES)
    for samples in (
        samples_of(path, "raw", layout=Patches(PATCH, 3, within="/scans", pad=True)),
        samples_of(bare, ".", layout=Patches(PATCH, 3, within="/", pad=True)),
    ):
        assert len(samples) == 13
        for id, (patch,) in zip(samples.ids, samples, strict=True):
            np.testing.assert_array_equal(patch, expected(id))
        first, second = ({id[:4] for id in part.ids} for part in samples.split([0.5, 0.5]))
        assert not first & second


def test_a_state_names_the_new_arguments_only_where_they_are_given(tmp_path):
    path = write(tmp_path / "deep.h5", raw=VOLUMES["deep"])
    plain, padded = (loader_of(path, "raw", layout=Patches(PATCH, pad=pad)) for pad in (False, True))
    assert "Patches(shape=(4, 5, 6), stride=(4, 5, 6))" in str(plain.state_dict())
    with pytest.raises(ConfigError, match="pad=True"):
        plain.load_state_dict(padded.state_dict())
