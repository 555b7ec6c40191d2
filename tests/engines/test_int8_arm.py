"""The extension, cross-compiled and run by an Arm Python under qemu, against this CPU's bits."""

import array
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.int8 import LENGTHS, both_encoders, made_up_tickets, made_up_weights

native = pytest.importorskip("worker.engines.int8._native")

COMPILER = os.environ.get("ARM_CC", "aarch64-linux-gnu-gcc")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
ARM_PYTHON = CACHE / "ticket-worker/arm-python"
WITH_DOT_PRODUCTS, WITHOUT = "neoverse-n1", "cortex-a72"  # Graviton 2 and 1

pytestmark = [
    pytest.mark.skipif("avx2" not in native.kernels(), reason="needs AVX2 to compare with"),
    pytest.mark.skipif(
        not (all(map(shutil.which, (COMPILER.split()[0], "qemu-aarch64"))) and ARM_PYTHON.exists()),
        reason=f"needs {COMPILER}, qemu-aarch64 and an Arm Python, which .ci/arm-tools installs",
    ),
]

# That Python has no numpy, so it gets the calls that were made here with plain arrays.
REPLAY = """
import pickle, sys
import _native

results = []
for recipe, (ids, lengths, pooled, moments) in pickle.load(sys.stdin.buffer):
    encoder = _native.build(*recipe)
    scratch = bytearray(_native.scratch_bytes(encoder))
    _native.encode(encoder, "neon", ids, lengths, pooled, scratch, moments)
    results.append((pooled, moments))
pickle.dump((_native.kernels(), results), sys.stdout.buffer)
"""


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    tools = {
        "CC": f"{COMPILER} -I{ARM_PYTHON}/include/python3.11",
        "LDSHARED": f"{COMPILER} -shared",
    }
    build = [sys.executable, "setup.py", "-q", "build_ext", "-b", folder, "-t", folder]
    # CFLAGS replaces this Python's own flags, some of which are for x86.
    environment = os.environ | tools | {"CFLAGS": "-Wall"}
    subprocess.run(build, cwd=Path(__file__).parents[2], env=environment, check=True)

    def replay(cpu, calls):
        qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu]
        output = subprocess.check_output(
            [*qemu, ARM_PYTHON / "bin/python3.11", "-S", "-c", REPLAY],
            input=pickle.dumps(calls),
            cwd=folder / "worker/engines/int8",
            env={"PATH": os.environ["PATH"]},
        )
        return pickle.loads(output)

    return replay


def plain(value):
    if isinstance(value, np.ndarray):
        return array.array(value.dtype.char, value.tobytes())
    return tuple(map(plain, value)) if isinstance(value, tuple) else value


def test_neon_gives_the_bits_of_avx2(on_arm, monkeypatch):
    build, encode = native.build, native.encode
    recipes, calls, expected = {}, [], []

    def recorded_build(*recipe):
        encoder = build(*recipe)
        recipes[encoder] = plain(recipe)
        return encoder

    def recorded_encode(encoder, kernel, ids, lengths, pooled, scratch, moments):
        calls.append((recipes[encoder], plain((ids, lengths, np.zeros_like(pooled), moments))))
        encode(encoder, kernel, ids, lengths, pooled, scratch, moments)
        expected.append(plain((pooled, moments)))

    monkeypatch.setattr(native, "build", recorded_build)
    monkeypatch.setattr(native, "encode", recorded_encode)
    for weights in (made_up_weights(), made_up_weights(heads=2, pooling="mean")):
        for encoder in both_encoders(weights):
            encoder.pooled(made_up_tickets(LENGTHS[:13]), "avx2")

    kernels, results = on_arm(WITH_DOT_PRODUCTS, calls)
    assert kernels == ("neon",)
    assert [got == wanted for got, wanted in zip(results, expected, strict=True)] == [True] * 6


def test_an_older_arm_cpu_loads_the_extension_and_has_no_kernel(on_arm):
    assert on_arm(WITHOUT, []) == ((), [])
