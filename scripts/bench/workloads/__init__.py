"""The workloads, with their sizes and floors."""

from __future__ import annotations

from pathlib import Path

from bench.page_cache import load_into_page_cache
from bench.workloads.base import SHUFFLE_BUFFER, WORKERS, Reads, Workload
from bench.workloads.cells import Sparse
from bench.workloads.images import Augment, Decoded, Jpeg, Ops, Standardize
from bench.workloads.layouts import Episodes, Molecules, Patches
from bench.workloads.rows import Filtered, Jets, Noop, Ragged
from bench.workloads.weighted import Weighted

__all__ = ["AS_STORED", "SHUFFLE_BUFFER", "WORKERS", "WORKLOADS", "Reads", "Workload", "warm_paths"]

_ALL = "PyTorch", "Grain", "Keras"
_CONVERTED = "tf.data", "LitData"
_TUNED = ("PyTorch with tuned NumPy",)

#: The workloads that only deliver what is stored. Their limit is measured too.
AS_STORED = (
    Workload("rows", 4, 65536, (128, 2), "float32", "contiguous", 256, peers=_ALL, further_peers=_CONVERTED),
    Workload("images", 4, 2048, (96, 96, 3), "uint8", "row", 64, peers=_ALL, share_floor=0.85),
    Workload("autochunk", 4, 4096, (64, 64, 3), "uint8", "own", 64, peers=_ALL, share_floor=0.7),
    Workload("volumes", 4, 48, (64, 128, 128), "float32", "contiguous", 4, peers=_ALL, share_floor=0.75, cold_floor=1),
    Workload("ecg", 1024, None, (5000, 12), "float32", "own", 64, scalars=19, peers=_ALL, share_floor=0.75),
)

_SMALL_IMAGES = 4, 16384, (40, 40, 3), "uint8", "contiguous", 256
_JPEGS = 4, 4096, (128, 128, 3), "uint8", "ragged", 64
_RECORDINGS = 4, 8192, (3, 1500), "int16"

WORKLOADS = {
    workload.name: workload
    for workload in (
        *AS_STORED,
        Noop("noop", 4, 16384, (128, 2), "float32", "contiguous", 256, floor=1.4),
        Augment("augment", *_SMALL_IMAGES, floor=1.3),
        Jpeg("jpeg", *_JPEGS, floor=1.6),
        Ops("ops", *_SMALL_IMAGES, floor=20, files_of="augment", further_peers=_TUNED + _CONVERTED),
        Standardize("standardize", 4, 2048, (96, 96, 3), "uint8", "contiguous", 64, floor=20, further_peers=_TUNED),
        Decoded("decoded", *_JPEGS, floor=3, files_of="jpeg", further_peers=_CONVERTED),
        Jets("jets", 4, 25000, (40,), "float32", "lzf", 1000, floor=1.7),
        Filtered("lzf", *_RECORDINGS, "lzf", 64, floor=3.5),
        Filtered("blosc", *_RECORDINGS, "blosc", 64, floor=5.5),
        Filtered("zstd", *_RECORDINGS, "zstd", 64, floor=3.3),
        Ragged("ragged", 4, 32768, (20, 400), "int32", "ragged", 128, floor=30),
        Molecules("molecules", 1, 16384, (5, 60), "float32", "contiguous", 128, floor=20),
        Sparse("sparse", 4, 8192, (12000,), "float32", "own", 128, floor=3.5),
        Episodes("episodes", 4, 16, (160, 80, 80, 3), "uint8", "own", 64, floor=15),
        Patches("patches", 1, None, (256, 512, 512), "uint16", "own", 4, floor=3),
        Weighted("weighted", 4, 4096, (64, 64, 3), "uint8", "gzip", 64, floor=12),
    )
}


def warm_paths(workload: Workload, data: Path) -> list[str]:
    paths = workload.paths(data)
    load_into_page_cache(paths)
    return paths
