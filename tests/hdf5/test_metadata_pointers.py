"""Damaged metadata gives wrong addresses or `struct.error`, and nothing worse."""

import contextlib
import struct

import h5py
import numpy as np
import pytest

from tensorgen.hdf5.metadata_pointers import Pointer, children_of, in_superblock


def addresses_reached(data):
    """The addresses to which the superblock leads, at any depth."""
    reached, pending = set(), [Pointer(0, 100, in_superblock)]
    while pending:
        address, size, pointers_in = pending.pop()
        if address < len(data) and address not in reached:
            reached.add(address)
            with contextlib.suppress(struct.error):
                pending += (pointers_in or children_of)(data[address : address + size])
    return reached


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_every_object_is_reached_and_damage_raises_no_other_error(tmp_path, libver):
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        group = file.create_group("data", track_order=libver == "latest")
        shapes = [None, (None, 2), (None, None)] * 4
        datasets = [
            group.create_dataset(f"x{number}", data=np.zeros((3, 2)), chunks=(1, 2), maxshape=maxshape)
            for number, maxshape in enumerate(shapes)
        ]
        headers = {h5py.h5o.get_info(dataset.id).addr for dataset in datasets}
    data = (tmp_path / "a.h5").read_bytes()
    reached = addresses_reached(data)
    assert headers <= reached
    rng = np.random.default_rng(0)
    for _ in range(300):
        damaged = np.frombuffer(data, "u1").copy()
        damaged[(rng.choice(sorted(reached), 8) + rng.integers(4, 80, 8)) % len(data)] = rng.integers(256, size=8)
        assert 0 in addresses_reached(damaged.tobytes())
