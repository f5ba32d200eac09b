"""Every value equals what h5py reads."""

import itertools
import tempfile
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import CORPUS, datasets_of, samples_of, write
from tensorgen import DataError, Field, Loader
from tensorgen.hdf5.bit_fields import readable
from tensorgen.hdf5.catalog import list_datasets
from tensorgen.kernels import fletcher32


def assert_reads(path, expected, layout="rows", **arguments):
    """`expected` maps each dataset to what h5py reads. The result says which were read directly."""
    arguments = {"batch_size": 3, "num_workers": 0, "seed": 0} | arguments
    with Loader(path, {name: name for name in expected}, layout=layout, **arguments) as loader:
        ids, batches = zip(*loader.with_ids(), strict=True)
        sources = datasets_of(loader)
    rows = [int(id.rsplit(":")[-1]) if layout == "rows" else 0 for id in itertools.chain(*ids)]
    for name, values in expected.items():
        values = np.asarray(values) if layout == "rows" else np.asarray(values)[np.newaxis]
        found = np.concatenate([x[name] for (x,) in batches])
        assert sorted(rows) == list(range(len(values)))
        assert batches[0][0][name].dtype.isnative
        assert found.dtype.names or found.dtype == values.dtype.newbyteorder("=")
        assert found.shape == values.shape
        assert found.tobytes() == values[rows].astype(found.dtype).tobytes(), name
    return all(not storage.needs_h5py for source in sources for storage in source.index.formats)


FILES = sorted(path for path in CORPUS.glob("*/*") if h5py.is_hdf5(path))


@pytest.mark.slow
@pytest.mark.parametrize("path", FILES or [None], ids=lambda path: path and path.name)
def test_public_files(corpus, path, monkeypatch):
    by_length, unreadable, scalars, ragged, texts = {}, [], {}, {}, {}
    with monkeypatch.context() as patch, h5py.File(path, "r") as file:
        patch.chdir(path.parent)  # Only there does h5py find external storage.
        for name, *_ in list_datasets(file, file.filename, "", lambda _: None).stored:
            try:
                values = file[name][()]
            except OSError:
                unreadable.append(name)
                continue
            if isinstance(h5py.check_vlen_dtype(file[name].dtype), np.dtype):
                ragged[name] = values
            elif (
                file[name].shape is not None
                and file[name].dtype.hasobject
                and h5py.check_string_dtype(file[name].dtype)
            ):
                texts[name] = file[name].asstr()[...].tolist()
            elif file[name].shape is None or file[name].dtype.hasobject:
                unreadable.append(name)
            elif np.ndim(values) == 0:
                scalars[name] = np.array(values, file[name].dtype)
            elif len(values):
                by_length.setdefault(len(values), {})[name] = values
    assert by_length or unreadable or scalars or ragged
    for datasets in by_length.values():
        assert_reads(path, datasets, shuffle=False, batch_size=64)
        assert_reads(path, datasets, shuffle_buffer=256, batch_size=64)
        assert_reads(path, datasets, layout="files")
    for datasets in sorted(by_length.values(), key=len)[-2:]:
        assert_reads(path, datasets, num_workers=1, batch_size=16)
    if scalars:
        assert_reads(path, scalars, layout="files")
    for name, rows in ragged.items():
        found = [x[0] for (x,) in Loader(path, name, batch_size=1, shuffle=False, num_workers=0)]
        assert [(row.dtype, row.tolist()) for row in found] == [(row.dtype, row.tolist()) for row in rows]
    for name, text in texts.items():
        assert Loader(path, name, layout="files", num_workers=0).batch(0)[0][0].tolist() == text
    for name in unreadable:
        with pytest.raises(DataError) as caught:
            list(Loader(path, name, layout="files", num_workers=0))
        assert (caught.value.path, caught.value.dataset) == (str(path), name)


@st.composite
def stored_datasets(draw):
    shape = (draw(st.integers(1, 20)), *draw(st.lists(st.integers(1, 6), max_size=3)))
    kind = draw(st.sampled_from(["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8"]))
    dtype = np.dtype(kind).newbyteorder(draw(st.sampled_from("<>")))
    options = {}
    if draw(st.integers(0, 4)):
        growing = draw(st.lists(st.booleans(), min_size=len(shape), max_size=len(shape)))
        if not draw(st.booleans()):
            growing = [False] * len(shape)
        sizes = [
            draw(st.integers(1, size + 3 * grows) | st.just(size)) for size, grows in zip(shape, growing, strict=True)
        ]
        options = {
            "chunks": (draw(st.sampled_from([1, sizes[0]])), *sizes[1:]),
            "maxshape": tuple(None if grows else size for size, grows in zip(shape, growing, strict=True)),
            "compression": draw(st.sampled_from([None, "gzip", "gzip", "lzf"])),
            "shuffle": draw(st.booleans()),
            "fletcher32": draw(st.booleans()),
        }
    if draw(st.booleans()):
        options["fillvalue"] = dtype.type(3)
    written = draw(st.sampled_from([slice(None), slice(None), slice(0), slice(shape[0] // 2), slice(None, None, 5)]))
    return shape, dtype, options, written


@settings(max_examples=400)
@given(
    stored_datasets(),
    st.fixed_dictionaries(
        {"libver": st.sampled_from(["earliest", "latest"]), "userblock_size": st.sampled_from([0, 512])}
    ),
    st.fixed_dictionaries(
        {
            "layout": st.sampled_from(["rows", "rows", "rows", "files"]),
            "shuffle": st.booleans(),
            "batch_size": st.integers(1, 7),
            "shuffle_buffer": st.sampled_from([1, 500, "1GiB"]),
            "cache_size": st.sampled_from([0, 300]),
            "num_workers": st.sampled_from([0] * 14 + [1]),
        }
    ),
)
def test_any_shape_type_chunking_and_filters(stored, file_options, arguments):
    shape, dtype, options, written = stored
    noise = np.random.default_rng(0).integers(0, 2 if dtype.kind == "b" else 256, (*shape, dtype.itemsize), "u1")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.h5")
        with h5py.File(path, "w", **file_options) as file:
            dataset = file.create_dataset("x", shape, dtype, **options)
            if written != slice(0):
                dataset[written] = noise.view(dtype)[written, ..., 0]
        with h5py.File(path, "r") as file:
            expected = file["x"][()]
        assert_reads(path, {"x": expected}, **arguments)


@pytest.mark.parametrize("userblock_size", [0, 1024])
@pytest.mark.parametrize(
    "options",
    [{}, {"chunks": (5, 3)}, {"chunks": (1, 6), "compression": "gzip", "shuffle": True, "fletcher32": True}],
)
def test_the_usual_storages_are_read_directly(tmp_path, options, userblock_size):
    values = np.arange(120, dtype=">i4").reshape(20, 6)
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=userblock_size) as file:
        file.create_dataset("x", data=values, **options)
        file.create_dataset("flag", data=values > 50, **options)
        file.create_dataset("unwritten", values.shape, "f4", fillvalue=2.5, **options)
    expected = {"x": values, "flag": values > 50, "unwritten": np.full((20, 6), 2.5, "f4")}
    assert assert_reads(tmp_path / "a.h5", expected, num_workers=1)


@pytest.mark.parametrize("width", [3, 64, 192, 1024, 5000])
@pytest.mark.parametrize("chunks", [None, 4])
def test_mapped_rows_of_any_width_at_any_offset(tmp_path, width, chunks):
    values = np.random.default_rng(0).random((3, 10, width), "f4")
    options = {"chunks": (chunks, width)} if chunks else {}
    for alike in True, False:
        paths = [
            write(tmp_path / f"{alike}{i}.h5", a=np.zeros(1 if alike else 3001 + i, "u1"), x=(shard, options))
            for i, shard in enumerate(values)
        ]
        with Loader(paths, "x", layout="rows", batch_size=4, shuffle=False, num_workers=1) as loader:
            for _ in range(2):
                assert np.array_equal(np.concatenate([x for (x,) in loader]), values.reshape(30, width))


def test_a_chunk_that_skipped_a_filter(tmp_path):
    values = np.arange(40, dtype="i4").reshape(4, 10)
    path = write(tmp_path / "a.h5", x=(values, {"chunks": (1, 10), "compression": "gzip", "shuffle": True}))
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((2, 0), values[2].tobytes(), filter_mask=0b11)
    assert assert_reads(path, {"x": values})


def test_filters_in_an_unusual_order(tmp_path):
    values = np.arange(35, dtype="i8").reshape(7, 5)
    for order in itertools.permutations(["set_shuffle", "set_fletcher32", "set_deflate"]):
        creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        creation.set_chunk((2, 5))
        for name in order:
            getattr(creation, name)()
        assert assert_reads(write(tmp_path / f"{order}.h5", x=(values, {"dcpl": creation})), {"x": values})


def test_an_unusual_bit_layout_goes_through_h5py(tmp_path):
    narrow = h5py.h5t.STD_I32LE.copy()
    narrow.set_precision(12)
    narrow.set_offset(4)
    values = np.arange(-10, 10, dtype="i4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        h5py.Dataset(h5py.h5d.create(file.id, b"x", narrow, h5py.h5s.create_simple((20,))))[:] = values
    assert not assert_reads(tmp_path / "a.h5", {"x": values})


@pytest.mark.parametrize("chunked", [False, True])
def test_bit_fields_of_one_bit_are_read_though_h5py_cannot(tmp_path, chunked):
    """PyTables 3.12 stores booleans so. h5py has no call that makes this type, so its encoded precision is changed."""
    h5t = h5py.h5t
    one_bit = h5t.decode(h5t.STD_B8LE.encode()[:-2] + b"\x01\x00")
    record = h5t.create(h5t.COMPOUND, 10)
    record.insert(b"n", 0, h5t.STD_I64LE)
    record.insert(b"flags", 8, h5t.array_create(one_bit, (2,)))
    flags = np.random.default_rng(0).integers(2, size=(20, 2), dtype="u1")
    records = np.array(list(enumerate(flags)), [("n", "<i8"), ("flags", "u1", 2)])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, stored, values in (b"x", one_bit, flags), (b"t", record, records):
            creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            if chunked:
                creation.set_chunk((4, *values.shape[1:]))
                creation.set_deflate(1)
            dataset = h5py.h5d.create(file.id, name, stored, h5py.h5s.create_simple(values.shape), creation)
            dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, values, stored)
        h5py.h5a.create(file.id, b"flag", one_bit, h5py.h5s.create(h5py.h5s.SCALAR)).write(np.array(1, "u1"), one_bit)
    assert samples_of(tmp_path / "a.h5", "t", Field(attribute="flag"))[0][1] == 1
    for layout in "rows", "files":
        assert not assert_reads(tmp_path / "a.h5", {"x": flags, "t": records}, layout)
    with h5py.File(tmp_path / "a.h5") as file:
        for index in 3, np.s_[3, 1:], np.s_[[2, 7], 1], np.s_[1::4]:  # As the profile's baseline asks.
            np.testing.assert_array_equal(readable(file["x"].id)[index], flags[index], strict=True)


@given(st.binary(max_size=1500) | st.builds(lambda size: b"\xff" * size, st.integers(0, 1500)))
def test_fletcher32_equals_its_definition(data):
    first = second = 0
    for at in range(0, len(data), 2):
        first += int.from_bytes(data[at : at + 2].ljust(2, b"\0"), "big")
        second += first
    while max(first, second) > 0xFFFF:
        first, second = (first & 0xFFFF) + (first >> 16), (second & 0xFFFF) + (second >> 16)
    assert fletcher32(data) == second << 16 | first


def test_samples_with_no_elements(tmp_path):
    assert_reads(
        write(tmp_path / "a.h5", x=np.zeros((5, 0)), y=np.arange(5)), {"x": np.zeros((5, 0)), "y": np.arange(5)}
    )
