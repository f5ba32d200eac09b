"""From stored values to the arrays of a batch."""

import h5py
import numpy as np
import pytest

from support import as_bytes, assert_same, loader_of, samples_of, write, write_shards, x_of
from tensorgen import ConfigError, DataError, Field, Groups


@pytest.fixture
def made(tmp_path):
    def made(values, **steps):
        path = write(tmp_path / "a.h5", v=np.array(values))
        with loader_of(path, Field("v", **steps), layout="rows", batch_size=100) as loader:
            return loader.batch(0)[0]

    return made


@pytest.mark.parametrize(
    ("values", "steps", "expected", "dtype"),
    [
        ([1, 2], {"dtype": "float32"}, [1, 2], "f4"),
        ([0.1, np.inf], {"dtype": "float32"}, np.float32([0.1, np.inf]), "f4"),
        ([1.0, 255.0], {"dtype": "uint8"}, [1, 255], "u1"),
        ([0, 1], {"dtype": bool}, [False, True], "?"),
        ([b"12", b" -3.0"], {"dtype": "int16"}, [12, -3], "i2"),
        ([[1, 2, 3]], {"shape": 2}, [[1, 2]], "i8"),
        ([[[1, 2, 3]]], {"shape": (2, 2), "pad": -1}, [[[1, 2], [-1, -1]]], "i8"),
        ([1, 2], {"shape": (1,)}, [[1], [2]], "i8"),
        ([[1], [2]], {"shape": ()}, [1, 2], "i8"),
        ([[1, 0.5]], {"shape": 1, "dtype": int}, [[1]], "i8"),
        ([2, 0], {"classes": 3}, [[0, 0, 1], [1, 0, 0]], "f4"),
        ([[1.0], [0.0]], {"classes": 2, "dtype": "uint8"}, [[0, 1], [1, 0]], "u1"),
        ([[0, 1]], {"classes": 2, "shape": 3}, [[[1, 0], [0, 1], [0, 0]]], "f4"),
        ([b"dog", b"cat"], {"classes": ["dog", "cat"]}, [[1, 0], [0, 1]], "f4"),
        ([b"dog", b"cat"], {"classes": {"dog": 1, "cat": 0}, "one_hot": False}, [1, 0], "i8"),
        ([1, 0], {"classes": ["dog", "cat"], "one_hot": False}, [1, 0], "i8"),
        ([4, 1], {"classes": [1, 2, 4], "one_hot": False}, [2, 0], "i8"),
        ([1, 2], {"classes": ["1", "2"], "one_hot": False}, [0, 1], "i8"),
        ([17.9, 18, 70], {"bins": [18, 65], "one_hot": False}, [0, 1, 2], "i8"),
        ([20], {"bins": [18, 65]}, [[0, 1, 0]], "f4"),
        ([1, -1], {"classes": 2, "sentinel": -1}, [[0, 1], [0, 0]], "f4"),
        ([1, 255], {"classes": 2, "sentinel": 255, "one_hot": False, "missing": -100}, [1, -100], "i8"),
        ([b"a", b"?"], {"classes": ["a", "other"], "sentinel": "?", "missing": "other"}, [[1, 0], [0, 1]], "f4"),
        ([1, np.nan], {"sentinel": np.nan, "missing": -1, "dtype": int}, [1, -1], "i8"),
        ([1, -9, -8], {"sentinel": [-9, -8], "missing": np.nan, "dtype": "f4"}, [1, np.nan, np.nan], "f4"),
        (np.float32([1, -9.9]), {"sentinel": -9.9, "missing": 0}, [1, 0], "f4"),
        ([1, -9], {"sentinel": -9}, [1, -9], "i8"),
        ([1, 5], {"standardize": (1, 2)}, [0, 2], "f4"),
        ([1.0, 3, -1], {"standardize": True, "sentinel": -1}, [-1, 1, 0], "f8"),
        ([[0, 2], [4, 6]], {"standardize": "channels"}, [[-1, -1], [1, 1]], "f4"),
        ([[0, 2], [4, 4]], {"standardize": "sample", "shape": 3}, [[-1, 1, 0], [0, 0, 0]], "f4"),
        ([[1, 3]], {"standardize": True, "shape": 4, "pad": 9}, [[-1, 1, 9, 9]], "f4"),
        ([2**40, 2**40 + 2], {"standardize": True}, [-1, 1], "f4"),
    ],
)
def test_what_a_field_makes(made, values, steps, expected, dtype):
    np.testing.assert_array_equal(made(values, **steps), np.array(expected, dtype), strict=True)


@pytest.mark.parametrize(
    ("values", "steps", "words"),
    [
        ([1, 1.5], {"dtype": int}, "1.5, which a cast to int64 would change"),
        ([1, np.nan], {"dtype": int}, "nan, which a cast"),
        ([1, 256], {"dtype": "uint8"}, "256, which a cast"),
        ([1, -1], {"dtype": "uint64"}, "-1, which a cast"),
        (np.uint8([1, 200]), {"dtype": "int8"}, "200, which a cast"),
        ([1, 2], {"dtype": bool}, "2, which a cast"),
        ([1, 2**24 + 1], {"dtype": "float32"}, "16777217, which a cast"),
        ([1, 1e6], {"dtype": "float16"}, "1000000.0, which a cast"),
        ([1, 1j], {"dtype": "float64"}, "1j, which a cast"),
        ([b"1", b"one"], {"dtype": int}, "'one', which a cast"),
        ([1, -1], {"dtype": "uint8", "sentinel": -1}, "-1, which a cast"),
        ([0, 3], {"classes": 3}, "3, but its 3 classes are numbered 0 to 2"),
        ([0, -1], {"classes": 3}, "sentinel="),
        ([0, 0.5], {"classes": 3}, "0.5, but its 3 classes"),
        ([b"a", b"B"], {"classes": ["a", "b"]}, "'B', which is none of its classes"),
        (np.float32([1, 1.5]), {"classes": [1, 2]}, "none of its classes"),
        ([0, np.nan], {"bins": [1]}, "lies in no bin"),
        ([1, 5], {"validate": lambda value: value < 3}, "validate refused"),
        ([1, 0], {"validate": lambda value: 1 // int(value)}, "validate raised ZeroDivisionError"),
    ],
)
def test_a_value_that_would_change_or_has_no_class_fails_its_sample(made, values, steps, words):
    with pytest.raises(DataError, match=words) as caught:
        made(values, **steps)
    assert (caught.value.sample, caught.value.dataset) == ("a:1", "v")


@pytest.mark.parametrize(
    ("values", "steps", "words"),
    [
        ([[1, 2]], {"shape": (2, 2)}, "does not add or remove"),
        ([1], {"missing": np.nan}, "cannot hold missing=nan"),
        (np.uint8([[1]]), {"shape": 2, "pad": -1}, "cannot hold pad=-1"),
        ([1], {"standardize": True, "dtype": int}, "must be a float"),
        ([b"a"], {"bins": [1]}, "need real numbers"),
        ([1], {"sentinel": "NA"}, "never equals"),
        ([[1, 2]], {"standardize": ([0, 0, 0], 1)}, "do not fit"),
        ([[1, 2]], {"part": 5}, "cannot take position 5"),
        ([1], {"augment": lambda value, rng: value}, "pass augment=True"),
    ],
)
def test_steps_that_do_not_fit_the_data_are_refused_at_once(made, values, steps, words):
    with pytest.raises(ConfigError, match=words):
        made(values, **steps)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"path": "x", "read": len},
        {"path": "x", "column": "y"},
        {"path": []},
        {"path": "x", "on": "id"},
        {"read": len, "first": True},
        {"read": 3},
        {"read": len, "cache": True},
        {"path": "x", "dtype": "floot"},
        {"path": "x", "shape": (0,)},
        {"path": "x", "classes": 0},
        {"path": "x", "classes": {"a", "b"}},
        {"path": "x", "classes": ["a", "a"]},
        {"path": "x", "classes": 2, "bins": [1]},
        {"path": "x", "bins": [2, 1]},
        {"path": "x", "one_hot": False},
        {"path": "x", "standardize": (0, 0)},
        {"path": "x", "part": (None,)},
        {"path": "x", "offsets": []},
        {"path": "x", "augment": lambda x: x},
        {"path": "x", "missing": [1, 2]},
        {"filename": "("},
    ],
)
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises(ConfigError):
        Field(**arguments)


@pytest.fixture(params=["groups", "variable"])
def bags(request, tmp_path):
    """Sequences of 2, 0, 5, 1 and 3 values, each its length."""
    values = [np.full(length, length, "f4") for length in (2, 0, 5, 1, 3)]
    if request.param == "groups":
        return write(tmp_path / "a.h5", **{f"s{n}__x": bag for n, bag in enumerate(values)}), Groups()
    return write(tmp_path / "a.h5", x=(np.array(values, object), {"dtype": h5py.vlen_dtype("f4")})), "rows"


@pytest.mark.parametrize("workers", [0, 1])
def test_padding_to_the_batchs_longest_with_a_mask_and_lengths(bags, workers):
    x, short = Field("x", shape=(None,), pad=-1), Field("x", shape=2)
    with loader_of(
        bags[0], [x, x.mask(), x.lengths(), short.lengths()], layout=bags[1], batch_size=2, num_workers=workers
    ) as loader:
        batches = [[leaf.tolist() for leaf in leaves] for (leaves,) in loader]
        whole = loader.arrays()[1][0]
    assert batches[0] == [[[2, 2], [-1, -1]], [[True, True], [False, False]], [2, 0], [2, 0]]
    assert batches[1] == [[[5] * 5, [1, -1, -1, -1, -1]], [[True] * 5, [True] + [False] * 4], [5, 1], [2, 1]]
    assert batches[2] == [[[3] * 3], [[True] * 3], [3], [2]]
    assert_same(whole[:2], (np.where(whole[1], whole[2][:, None], -1), np.arange(5) < whole[2][:, None]))


def test_ragged_data_with_no_instruction_names_the_cure(bags):
    with pytest.raises(DataError, match=r"Field\(\.\.\., shape=\.\.\.\).*batch's longest"):
        loader_of(bags[0], "x", layout=bags[1])
    assert [len(bag) for bag in samples_of(bags[0], "x", layout=bags[1]).values("x")] == [2, 0, 5, 1, 3]


def test_padding_comes_after_a_transform_and_after_a_replacement(bags):
    x = Field("x", shape=(None,), validate=lambda bag: len(bag) != 5)
    arguments = {"layout": bags[1], "on_error": "replace", "max_errors": 1, "batch_size": 5}
    ((padded,),) = loader_of(bags[0], x, transform=lambda sample, rng: (np.tile(sample[0], 2),), **arguments)
    assert padded.shape == (5, 6)
    assert np.array_equal((padded > 0).sum(axis=1), 2 * padded[:, 0])


def test_a_value_for_what_is_missing_and_a_mask_that_says_so(tmp_path):
    write(tmp_path / "1.h5", x=[1.0, 2], y=1, z=[5, 6]), write(tmp_path / "2.h5", x=[3.0, 4])
    y, z = Field("y", classes=2, missing=0), Field("z", missing=-1, shape=3)
    ((_, (labels, padded), (known, real)),) = loader_of(tmp_path, "x", [y, z], sample_weight=[y.mask(), z.mask()])
    assert (labels.tolist(), known.tolist()) == ([[0, 1], [0, 0]], [True, False])
    assert (padded.tolist(), real.tolist()) == ([[5, 6, 0], [-1, -1, -1]], [[True, True, False], [False] * 3])


@pytest.mark.parametrize("options", [{}, {"chunks": (4,), "compression": "gzip"}])
def test_rows_of_a_shard_that_lacks_a_field(tmp_path, options):
    write(tmp_path / "1.h5", x=range(8), y=(np.arange(8), options)), write(tmp_path / "2.h5", x=range(8, 11))
    ((x, y),) = loader_of(tmp_path, "x", Field("y", missing=-1), num_workers=1, shuffle=True)
    assert np.array_equal(y, np.where(x < 8, x, -1))


def test_a_field_that_no_file_has_needs_a_shape_and_draws_a_warning(shards, caplog):
    with pytest.raises(ConfigError, match="No file has a dataset 'z'"):
        samples_of(shards, "x", Field("z", missing=0))
    assert samples_of(shards, "x", Field("z", missing=7, shape=2))[0][1].tolist() == [7, 7]
    assert "'z' is missing from every sample" in caplog.text


def test_augmentations_run_as_augment_says_and_after_the_cache(tmp_path):
    paths = write_shards(tmp_path, rows=(10,))
    noisy = Field("x", augment=[lambda x, rng: x + rng.random(), lambda x, rng: np.multiply(x, -1, out=x)])

    def epochs(**arguments):
        with loader_of(paths, noisy, "x", **arguments) as loader:
            return [next(iter(loader)) for _ in range(2)], loader.arrays()[1]

    (first, second), whole = epochs(augment=True)
    assert_same([first[1], second[1], *whole], [x_of(range(10))] * 4)
    assert len(np.unique((-first[0] - first[1])[:, 0, 0])) == 10
    assert not np.array_equal(first[0], second[0])
    assert as_bytes(epochs(augment=True, cache_size="1MiB", num_workers=2)[0]) == as_bytes([first, second])
    assert_same(epochs(augment=False)[0][0][0], x_of(range(10)))


@pytest.mark.parametrize(
    ("change", "words"), [(lambda y, rng: y + 0.5, "cannot hold"), (lambda y, rng: [y, y], "shape")]
)
def test_an_augmentation_keeps_its_shape_and_type(shards, change, words):
    with pytest.raises(DataError, match=words):
        list(loader_of(shards, Field("y", augment=change), augment=True, layout="rows"))


def test_fields_of_one_dataset_share_no_memory(shards):
    for arguments in {}, {"transform": lambda sample, rng: sample}:
        (leaves,) = loader_of(shards, ["x", Field("x"), Field("x", sentinel=-1), "y"], **arguments).batch(0)
        assert not any(np.shares_memory(a, b) for n, a in enumerate(leaves) for b in leaves[:n])
