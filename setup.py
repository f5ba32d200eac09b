"""The compiled kernels. All else about the package is in setup.cfg."""

from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "tensorgen.kernels._compiled",
    ["tensorgen/kernels/_compiled.c"],
    depends=sorted(glob("tensorgen/kernels/*.h")),
    # A fused multiply and add would round otherwise than NumPy does.
    extra_compile_args=["-O3", "-ffp-contract=off", "-fno-fast-math"],
    # Without a compiler the install goes on, and the NumPy twins run.
    optional=True,
)

setup(ext_modules=[kernels])
