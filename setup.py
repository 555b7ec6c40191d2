"""Builds the C extensions where it can. pyproject.toml holds everything else."""

import platform
import sys
from pathlib import Path

from setuptools import Extension, setup


def extension(name: str, folder: str) -> Extension:
    return Extension(
        name,
        sources=sorted(map(str, Path(folder).glob("*.c"))),
        depends=sorted(map(str, Path(folder).glob("*.h"))),
        # No -march: each kernel names its own instructions, and the choice is made at run time.
        extra_compile_args=[
            "-std=gnu11",
            "-O3",
            "-g0",
            "-fno-fast-math",  # this and the next keep floats the same on every CPU
            "-ffp-contract=off",
            "-fno-math-errno",
            "-fno-strict-aliasing",
            "-fno-wrapv",  # Python's own flags turn it on, and it slows indexing
            "-fvisibility=hidden",
        ],
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        optional=True,  # without a compiler the install goes on, and slower code serves
    )


extensions = [extension("worker.speedups._loops", "worker/speedups")]
if platform.machine() in ("x86_64", "aarch64", "arm64") and sys.maxsize > 2**32:
    extensions.append(extension("worker.engines.int8._native", "worker/engines/int8/native"))
setup(ext_modules=extensions, options={"bdist_wheel": {"py_limited_api": "cp311"}})
