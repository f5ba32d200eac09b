"""`Field(decode=)`: images, however their bytes are stored, and the user's own decoders."""

import io
import struct
import zlib

import h5py
import numpy as np
import pytest
from PIL import Image

from support import is_direct, loader_of, ragged, samples_of, write
from tensorgen import ConfigError, DataError, Field, Groups, Windows, ops

IMAGE = Field("x", decode="image")


def picture(number, shape=(16, 24, 3), dtype="u1"):
    return (np.indices(shape).sum(axis=0) * 5 + 20 * number).astype(dtype)


def encoded(pixels, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def as_rows(images):
    return ragged([np.frombuffer(image, np.uint8) for image in images])


def as_padded(images):
    width = max(map(len, images)) + 3
    return np.array([np.frombuffer(image.ljust(width, b"\0"), np.uint8) for image in images])


STORED = {
    "variable-length rows": as_rows,
    "padded rows": as_padded,
    "compressed padded rows": lambda images: (as_padded(images), {"chunks": True, "compression": "gzip"}),
    "fixed strings": np.array,
    "opaque values": lambda images: as_padded(images).view(f"V{max(map(len, images)) + 3}")[:, 0],
}


def by_pillow(images):
    return np.array([np.asarray(Image.open(io.BytesIO(image))) for image in images])


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_images_are_decoded_as_pillow_decodes_them(tmp_path, stored, kind):
    images = [encoded(picture(number), kind) for number in range(5)]
    loader = loader_of(write(tmp_path / "a.h5", x=STORED[stored](images)), IMAGE, batch_size=2)
    assert is_direct(loader)
    found = loader.arrays()[1][0]
    assert found.dtype == np.uint8
    np.testing.assert_allclose(found.astype(int), by_pillow(images), atol=2 if kind == "JPEG" else 0)


@pytest.mark.parametrize("store", [np.void, lambda image: np.frombuffer(image, np.uint8)])
def test_an_image_may_be_a_dataset_of_its_own(tmp_path, store):
    path = write(tmp_path / "a.h5", **{f"s{n}__x": store(encoded(picture(n))) for n in range(3)})
    with loader_of(path, IMAGE, layout=Groups("/"), num_workers=1) as loader:
        np.testing.assert_array_equal(loader.batch(0)[0], [picture(n) for n in range(3)])


def test_each_frame_of_a_window_is_decoded(tmp_path):
    images = [encoded(picture(number), "JPEG") for number in range(4)]
    path = write(tmp_path / "a.h5", x=as_rows(images))
    frames = loader_of(path, IMAGE).batch(0)[0]
    np.testing.assert_array_equal(loader_of(path, IMAGE, layout=Windows(3)).batch(0)[0], [frames[:3], frames[1:]])


@pytest.mark.parametrize(("shape", "dtype"), [((4, 5), "u1"), ((4, 5), "u2"), ((4, 5, 4), "u1")])
def test_a_png_keeps_its_channels_and_its_depth(tmp_path, shape, dtype):
    pixels = picture(30, shape, dtype)
    (found,) = samples_of(write(tmp_path / "a.h5", x=as_rows([encoded(pixels)])), IMAGE)[0]
    np.testing.assert_array_equal(found, np.atleast_3d(pixels), strict=True)


def test_images_of_several_sizes_and_grey_ones_share_a_batch_once_they_have_a_shape(tmp_path):
    images = [encoded(np.full(shape, 80, "u1"), "JPEG") for shape in ((9, 9, 3), (20, 7), (9, 9, 3))]
    path = write(tmp_path / "a.h5", x=as_rows(images))
    with pytest.raises(DataError, match=r"'a:1'.*\(20, 7, 1\)"):
        loader_of(path, IMAGE).batch(0)
    (found,) = loader_of(path, Field("x", decode="image", ops=[ops.Resize((4, 4))], shape=(4, 4, 3))).batch(0)
    np.testing.assert_array_equal(found, np.full((3, 4, 4, 3), 80, "u1"), strict=True)


def test_decoded_images_can_be_standardized(tmp_path):
    pixels = np.array([picture(number) for number in range(40)])
    path = write(tmp_path / "a.h5", x=as_rows(list(map(encoded, pixels))))
    found = loader_of(path, Field("x", decode="image", standardize="channels")).arrays()[1][0]
    np.testing.assert_allclose(found, (pixels - pixels.mean((0, 1, 2))) / pixels.std((0, 1, 2)), atol=1e-5)


def test_grey_and_colour_images_become_alike_and_are_never_padded_with_black_channels(tmp_path):
    pixels = [np.full((4, 4), 90, "u1"), np.full((4, 4, 3), (200, 100, 0), "u1"), np.full((4, 4, 4), 10, "u1")]
    path = write(tmp_path / "a.h5", x=as_rows(list(map(encoded, pixels))))

    def first_pixels(**arguments):
        return loader_of(path, Field("x", decode="image", **arguments), augment=False).batch(0)[0][:, 0, 0].tolist()

    colours = [[90] * 3, [200, 100, 0], [10] * 3]
    assert first_pixels(shape=(None, None, 3)) == colours
    assert first_pixels(shape=(4, 4)) == [90, 118, 10]
    expected = (colours - np.mean(colours, axis=0)) / np.std(colours, axis=0)
    for steps in [], [ops.RandomCrop((2, 2))]:
        np.testing.assert_allclose(first_pixels(standardize="channels", ops=steps), expected, atol=1e-6)
    with pytest.raises(ConfigError, match="3 makes every image RGB"):
        first_pixels(shape=(None, None, None))


def test_a_png_of_classes_gives_its_palette_indices_or_grey_values(tmp_path):
    labels, file = np.arange(6, dtype="u1").reshape(2, 3) % 3, io.BytesIO()
    image = Image.fromarray(labels)
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    image.save(file, "PNG")
    path = write(tmp_path / "a.h5", x=as_rows([file.getvalue(), encoded(labels), encoded(picture(0))]))
    loader = loader_of(path, Field("x", decode="image", classes=3), batch_size=2)
    np.testing.assert_array_equal(loader.batch(0)[0], np.eye(3, dtype="f4")[[labels, labels]], strict=True)
    with pytest.raises(DataError, match="holds colours, and not classes"):
        loader.batch(1)


def enormous_png():
    header = b"IHDR" + struct.pack(">II5B", 60_000, 60_000, 8, 2, 0, 0, 0)
    return encoded(picture(0))[:12] + header + struct.pack(">I", zlib.crc32(header)) + encoded(picture(0))[33:]


def enormous_jpeg():
    image = encoded(picture(0), "JPEG")
    size = image.index(b"\xff\xc0") + 5
    return image[:size] + struct.pack(">HH", 60_000, 60_000) + image[size + 4 :]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (encoded(picture(0), "JPEG")[:-40], "its JPEG is damaged"),
        (encoded(picture(0))[:-30], "its PNG is damaged"),
        (encoded(picture(0), "BMP"), "neither a JPEG nor a PNG"),
        (b"", "it is empty"),
        (enormous_png(), "limit of 134,217,728 pixels.*60,000 by 60,000"),
        (enormous_jpeg(), "limit of 134,217,728 pixels.*60,000 by 60,000"),
    ],
    ids=["short JPEG", "short PNG", "BMP", "empty", "enormous PNG", "enormous JPEG"],
)
def test_a_bad_image_is_a_bad_sample_that_is_named(tmp_path, bad, words):
    good = encoded(picture(1), "JPEG")
    path = write(tmp_path / "a.h5", x=as_rows([good, bad, good]))
    with pytest.raises(DataError, match=f"'a:1'.*{words}"):
        loader_of(path, IMAGE).batch(0)
    ids, (found,) = loader_of(path, IMAGE, on_error="skip", max_errors=None).arrays()
    assert ids == ["a:0", "a:2"]
    np.testing.assert_array_equal(found, [samples_of(path, IMAGE)[0][0]] * 2)


def test_a_function_decodes_before_the_other_steps_and_its_results_are_cached(tmp_path):
    calls = []

    def unpack(stored):
        calls.append(stored)
        return np.unpackbits(stored)

    bits = np.random.default_rng(0).integers(0, 2, (10, 16), np.uint8)
    path = write(tmp_path / "a.h5", x=np.packbits(bits, axis=1))
    field = Field("x", decode=unpack, part=np.s_[2:], shape=(20,), dtype="float32", pad=-1)
    with loader_of(path, field, cache_size="1MiB") as loader:
        for _ in range(3):
            ((found,),) = loader
            expected = np.pad(bits[:, 2:].astype("f4"), [(0, 0), (0, 6)], constant_values=-1)
            np.testing.assert_array_equal(found, expected, strict=True)
    assert len(calls) == 10


@pytest.mark.parametrize("by_row", [False, True])
def test_a_function_is_given_opaque_values_of_any_size(tmp_path, by_row):
    values = [np.void(bytes(range(size))) for size in (3, 7, 5)]
    for number, value in enumerate(values):
        write(tmp_path / f"{number}.h5", x=np.array([value]) if by_row else value)
    field = Field("x", decode=lambda stored: [len(stored.tobytes()), isinstance(stored, np.void)])
    ((found,),) = loader_of(tmp_path, field)
    assert found.tolist() == [[3, 1], [7, 1], [5, 1]]


def test_a_function_that_raises_names_the_sample(tmp_path):
    path = write(tmp_path / "a.h5", x=np.array(["1", "one"], h5py.string_dtype()))
    with pytest.raises(DataError, match=r"'a:1'.*decode raised ValueError"):
        loader_of(path, Field("x", decode=int)).batch(0)


@pytest.mark.parametrize("arguments", [{"path": "x", "decode": "jpeg"}, {"read": len, "decode": "image"}])
def test_a_decode_that_cannot_work_is_refused(arguments):
    with pytest.raises(ConfigError, match="decode"):
        Field(**arguments)


def test_a_function_decodes_each_of_a_list_and_the_results_are_stacked(tmp_path):
    for name, first, second in ("a", [1, 2], [3, 4]), ("b", [5], [6]), ("c", [7], None), ("d", [8], [9, 9]):
        leads = {"i": first, "ii": second} if second else {"i": first}
        write(tmp_path / f"{name}.h5", **{key: np.void(zlib.compress(bytes(each))) for key, each in leads.items()})

    def inflated(stored):
        return np.frombuffer(zlib.decompress(stored.tobytes()), "u1")

    samples = samples_of(tmp_path, Field(["i", "ii"], decode=inflated, shape=(2, 2), missing=0), layout="files")
    assert [samples[n][0].tolist() for n in range(3)] == [[[1, 3], [2, 4]], [[5, 6], [0, 0]], [[7, 0], [0, 0]]]
    with pytest.raises(DataError, match="cannot be stacked"):
        samples[3]
    with pytest.raises(ConfigError, match="Make a Field of each"):
        Field(["i", "ii"], decode="image")


@pytest.mark.parametrize("standardize", [False, True])
def test_decoded_rows_of_windows_are_stacked(tmp_path, standardize):
    x = np.arange(12.0).reshape(6, 2)
    both = -np.stack([x, x + 1], axis=-1)
    field = Field(["x", "y"], decode=np.negative, standardize=standardize and "sample")
    samples = samples_of(write(tmp_path / "a.h5", x=x, y=x + 1), field, layout=Windows(3))
    window = both[1:4]
    np.testing.assert_allclose(samples[1][0], (window - window.mean()) / window.std() if standardize else window, 1e-5)
