"""Which compiled kernels this process may use."""

import os

from worker.engines.protocol import EngineUnavailableError

_ALL = ("avx2", "avx_vnni", "avx512_vnni", "amx")
# torch's and oneDNN's caps on instruction sets. A value that is not listed here caps nothing.
_ONEDNN_CAPS: dict[str, tuple[str, ...]] = {
    "sse41": (),
    "avx": (),
    "avx2": ("avx2",),
    "avx2_vnni": _ALL[:2],
    "avx2_vnni_2": _ALL[:2],
    "avx512_core": ("avx2",),
    "avx512_core_vnni": ("avx2", "avx512_vnni"),
    "avx512_core_bf16": ("avx2", "avx512_vnni"),
    "avx512_core_fp16": _ALL[:3],
    "avx10_1_512": _ALL[:3],
}
_CAPS: dict[str, dict[str, tuple[str, ...]]] = {
    "ONEDNN_MAX_CPU_ISA": _ONEDNN_CAPS,
    "DNNL_MAX_CPU_ISA": _ONEDNN_CAPS,
    "ATEN_CPU_CAPABILITY": {"default": (), "avx2": ("avx2",)},
}


def usable_kernels() -> list[str]:
    """Slowest first, and never empty."""
    try:
        from worker.engines.int8 import _native
    except ImportError:
        raise EngineUnavailableError(
            "its kernels were not compiled, which takes an x86-64 CPU, a C compiler and Python's "
            "headers at install"
        ) from None
    kernels = list(_native.kernels())
    if not kernels:
        raise EngineUnavailableError("it needs a CPU with AVX2")
    for variable, caps in _CAPS.items():
        allowed = caps.get(os.environ.get(variable, "").lower(), _ALL)
        kernels = [kernel for kernel in kernels if kernel in allowed]
        if not kernels:
            raise EngineUnavailableError(f"it needs AVX2, which {variable} rules out")
    return kernels
