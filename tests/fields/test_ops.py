"""`tensorgen.ops`: what each step gives, and how the random ones draw."""

import json
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from support import as_bytes, by_id, epochs, loader_of, ragged, samples_of, write, x_of
from tensorgen import ConfigError, DataError, Field, Patches, Windows, ops

X = x_of(range(400), (6, 8, 3))


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.h5", x=X, mask=X[..., 0].astype("i4"))


def augmented(path, *fields, **arguments):
    return next(iter(loader_of(path, *fields, augment=True, batch_size=1000, **arguments)))


def test_a_random_crop_and_flip_take_every_box_about_equally_often(path):
    (found,) = augmented(path, Field("x", ops=[ops.RandomCrop((5, 6)), ops.RandomFlip(axis=1)]))
    boxes = [(top, left, step) for top in range(2) for left in range(3) for step in (1, -1)]
    taken = Counter(
        (top, left, step)
        for sample, crop in zip(X, found, strict=True)
        for top, left, step in boxes
        if np.array_equal(crop, sample[top : top + 5, left : left + 6][:, ::step])
    )
    assert taken.total() == 400
    assert all(15 < taken[box] < 55 for box in boxes)


def test_a_crop_may_reach_into_padding_which_a_mask_marks(path):
    x = Field("x", ops=[ops.RandomFlip(0), ops.RandomCrop((6, 8), padding=(2, 0))], pad=-1)
    ((found, mask),) = augmented(path, [x, x.mask()])
    np.testing.assert_array_equal(mask, found[:, :, 0, 0] != -1)
    assert set(mask.sum(axis=1).tolist()) == {4, 5, 6}
    for sample, crop in zip(X, found, strict=True):
        padded = np.pad(sample, [(2, 2), (0, 0), (0, 0)], constant_values=-1)
        assert any(np.array_equal(crop, each[top : top + 6]) for top in range(5) for each in (padded, padded[::-1]))


@pytest.mark.parametrize(
    ("arguments", "delivered"),
    [
        ({"dtype": "int64", "pad": -100}, {5, -100}),
        ({"classes": [1, 5], "one_hot": False, "pad": -100}, {1, -100}),
        ({"standardize": (1, 2)}, {2, -0.5}),
    ],
)
def test_the_padding_of_a_crop_is_delivered_as_pad_and_is_no_label(tmp_path, arguments, delivered):
    path = write(tmp_path / "a.h5", x=np.full((20, 4, 4), 5, "u1"))
    (found,) = augmented(path, Field("x", ops=[ops.RandomCrop((4, 4), padding=2)], **arguments))
    assert set(found.ravel().tolist()) == delivered


def test_figures_are_those_of_all_that_a_random_crop_may_take(path):
    field = Field("x", ops=[ops.RandomCrop((1, 1))], standardize="channels", shape=(1, 1, 3))
    assert samples_of(path, field).figures == samples_of(path, Field("x", standardize="channels")).figures


def test_channels_that_a_transpose_has_moved_are_not_mistaken(path):
    with pytest.raises(ConfigError, match="channels_first"):
        samples_of(path, Field("x", ops=[ops.Transpose((2, 0, 1))], standardize="channels"))


def test_without_augmentation_a_crop_is_central_and_nothing_flips(path):
    field = Field("x", ops=[ops.RandomCrop((4, 4), padding=3), ops.RandomFlip(1), ops.Transpose((2, 0, 1))])
    expected = X[:, 1:5, 2:6].transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(loader_of(path, field, augment=False, batch_size=400).batch(0)[0], expected)
    np.testing.assert_array_equal(loader_of(path, field, augment=True).arrays()[1][0], expected)


@pytest.mark.parametrize(
    "make", [lambda: ops.RandomCrop((3, 3)), lambda: ops.RandomFlip(0), lambda: ops.RandomResizedCrop((4, 4))]
)
def test_one_object_draws_alike_in_two_fields_and_two_objects_do_not(path, make):
    op = make()
    fields = [Field("mask", ops=[op]), Field("mask", ops=[op], dtype="int64"), Field("mask", ops=[make()])]
    ((first, same, other),) = augmented(path, fields)
    assert np.array_equal(first, same)
    assert not np.array_equal(first, other)


def test_the_draws_follow_the_seed_the_epoch_and_the_sample_alone(path):
    arguments = {"inputs": Field("x", ops=[ops.RandomCrop((3, 3)), ops.RandomFlip(1)]), "augment": True}
    first, second = epochs(path, shuffle=False, **arguments)
    assert first != second
    assert epochs(path, shuffle=False, num_workers=2, cache_size="1MiB", **arguments) == [first, second]
    assert epochs(path, 1, shuffle=False, seed=2, **arguments) != [first]
    in_order, shuffled = by_id(loader_of(path, **arguments)), by_id(loader_of(path, shuffle=True, **arguments))
    assert all(np.array_equal(in_order[id], shuffled[id]) for id in in_order)


def test_a_state_resumes_with_the_same_draws(path):
    def make():
        return loader_of(path, Field("x", ops=[ops.RandomCrop((3, 3))]), augment=True, shuffle=True)

    loader, resumed = make(), make()
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert as_bytes(resumed) == as_bytes(batches)


def test_every_row_of_a_window_is_changed_alike(path):
    (found,) = augmented(path, Field("x", ops=[ops.RandomCrop((2, 2)), ops.RandomFlip(0)]), layout=Windows(3))
    assert found.shape == (398, 3, 2, 2, 3)
    assert (np.diff(found, axis=1) == X[0].size).all()


def test_ops_apply_to_patches_and_to_ragged_rows(tmp_path):
    volume = x_of(range(8), (8, 8))
    path = write(tmp_path / "a.h5", x=volume, rows=ragged([np.arange(length) for length in (3, 9, 2)]))
    (found,) = loader_of(path, Field("x", ops=[ops.CenterCrop((2, 2, 2))]), layout=Patches((4, 4, 4))).batch(0)
    np.testing.assert_array_equal(found[0], volume[1:3, 1:3, 1:3])
    loader = loader_of(path, Field("rows", ops=[ops.CenterCrop(3)]), batch_size=2)
    assert loader.batch(0)[0].tolist() == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(DataError, match=r"'a:2'.*shape \(2,\), which is too small for CenterCrop"):
        loader.batch(1)


@pytest.mark.parametrize(("method", "name"), [(None, "BILINEAR"), ("cubic", "BICUBIC"), ("nearest", "NEAREST")])
def test_a_resized_image_is_what_pillow_gives(tmp_path, method, name):
    images = np.random.default_rng(0).integers(0, 256, (2, 20, 30, 3), np.uint8)
    (found,) = loader_of(write(tmp_path / "a.h5", x=images), Field("x", ops=[ops.Resize((7, 41), method)])).batch(0)
    expected = [np.asarray(Image.fromarray(image).resize((41, 7), Image.Resampling[name])) for image in images]
    np.testing.assert_array_equal(found, np.array(expected), strict=True)


def test_a_volume_is_interpolated_and_its_labels_are_not(tmp_path):
    ramp = np.indices((1, 8, 8, 8)).sum(axis=0)
    path, resize = write(tmp_path / "a.h5", x=ramp.astype("f4"), y=ramp % 2 * 7), [ops.Resize((4, 4, 4), None)]
    x, y = samples_of(path, Field("x", ops=resize), Field("y", ops=resize, dtype="f4"), layout="rows")[0]
    np.testing.assert_allclose(x[1:3, 1:3, 1:3], 2 * np.indices((2, 2, 2)).sum(axis=0) + 7.5, rtol=1e-6)
    assert set(y.ravel().tolist()) <= {0, 7}


def test_figures_and_shape_follow_the_ops(path):
    field = Field("x", ops=[ops.CenterCrop((2, 2)), ops.Transpose((2, 0, 1))], standardize="channels_first")
    found = loader_of(path, field).arrays()[1][0]
    assert found.shape == (400, 3, 2, 2)
    np.testing.assert_allclose([found.mean((0, 2, 3)), found.std((0, 2, 3))], [[0] * 3, [1] * 3], atol=1e-4)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: [ops.RandomCrop((7, 7))], r"\(6, 8, 3\), which is too small"),
        (lambda: [ops.RandomFlip(3)], "too few axes"),
        (lambda: [ops.CenterCrop((0, 2))], "shape of CenterCrop"),
        (lambda: [ops.Resize((2, 2), "smooth")], "nearest, linear"),
        (lambda: [ops.Transpose((0, 2))], "in some order"),
        (lambda: [ops.RandomResizedCrop((2, 2), scale=(1, 0.5))], r"\(least, greatest\)"),
        (lambda: [np.flip], "tensorgen.ops"),
    ],
)
def test_a_step_that_cannot_work_is_refused_at_the_start(path, make, words):
    with pytest.raises(ConfigError, match=words):
        loader_of(path, Field("x", ops=make()))
