"""A codec is added by one entry in the registry. The one here undoes a filter that HDF5 does not have."""

import h5py
import numpy as np
import pytest

from support import datasets_of, labels, loader_of, x_of
from tensorgen import DataError
from tensorgen.codecs.base import Codec, Filter
from tensorgen.codecs.registry import CODECS, ChunkDecoder, can_decode

XOR, KEY = 300, 0x5A


class XorCodec(Codec):
    compresses = False

    def supports(self, parameters):
        return len(parameters) == 2

    def decode(self, source, parameters, target):
        np.bitwise_xor(np.frombuffer(source, "u1"), parameters[1], out=np.frombuffer(target, "u1"))
        return target


def write_xored(path, chunk_rows, parameters=(7, KEY)):
    x = x_of(range(16))
    with h5py.File(path, "w") as file:
        file["y"] = np.arange(16)
        options = {"compression": XOR, "compression_opts": parameters, "allow_unknown_filter": True}
        dataset = file.create_dataset("x", x.shape, x.dtype, chunks=(chunk_rows, 4, 6), **options)
        for row in range(0, 16, chunk_rows):
            dataset.id.write_direct_chunk((row, 0, 0), (x[row : row + chunk_rows].view("u1") ^ KEY).tobytes())
    return path


@pytest.mark.parametrize("chunk_rows", [1, 4])
def test_a_registered_codec_reads_its_filter_directly_with_all_its_parameters(tmp_path, monkeypatch, chunk_rows):
    path = write_xored(tmp_path / "a.h5", chunk_rows)
    with pytest.raises(DataError, match="filter 300"):
        loader_of(path)
    monkeypatch.setitem(CODECS, XOR, XorCodec())
    for _ in range(2):  # The second index may come from the cache.
        with loader_of(path, shuffle=True) as loader:
            assert sorted(labels(loader)) == list(range(16))
            (stored,) = datasets_of(loader)[0].index.formats
            assert (stored.filters, stored.needs_h5py) == ((Filter(XOR, (7, KEY)),), None)


def test_parameters_that_a_codec_does_not_support_are_left_to_hdf5(tmp_path, monkeypatch):
    monkeypatch.setitem(CODECS, XOR, XorCodec())
    with pytest.raises(DataError, match=r"filter 300.*not installed"):
        loader_of(write_xored(tmp_path / "a.h5", 1, parameters=(KEY,)))


def test_two_compressing_filters_are_left_to_hdf5():
    gzip, shuffle = Filter(1, (4,)), Filter(2, (4,))
    assert (can_decode([shuffle, gzip]), can_decode([gzip, gzip])) == (True, False)


@pytest.mark.parametrize("options", [{"shuffle": True}, {"compression": "gzip"}, {"fletcher32": True}, {}])
@pytest.mark.parametrize("more", [{}, {"shuffle": True, "compression": "gzip"}])
def test_a_chunk_is_decoded_into_the_given_buffer_and_nowhere_beside_it(tmp_path, options, more):
    values = x_of(range(5))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", data=values, chunks=values.shape, **options | more)
        creation = dataset.id.get_create_plist()
        filters = [Filter(*creation.get_filter(n)[::2]) for n in range(creation.get_nfilters())]
        mask, stored = dataset.id.read_direct_chunk((0, 0, 0))
    buffer = bytearray(b"<" + bytes(values.nbytes) + b">")
    ChunkDecoder(filters).decode_into(stored, mask, memoryview(buffer)[1:-1])
    assert buffer == b"<" + values.tobytes() + b">"
