"""Which compiled kernels this process may use."""

import os

from worker.engines.protocol import EngineUnavailableError

_X86 = ("avx2", "avx_vnni", "avx512_vnni", "amx")
# torch's and oneDNN's caps on x86 instruction sets. A value that is not listed caps nothing.
_ONEDNN_CAPS: dict[str, tuple[str, ...]] = {
    "sse41": (),
    "avx": (),
    "avx2": ("avx2",),
    "avx2_vnni": _X86[:2],
    "avx2_vnni_2": _X86[:2],
    "avx512_core": ("avx2",),
    "avx512_core_vnni": ("avx2", "avx512_vnni"),
    "avx512_core_bf16": ("avx2", "avx512_vnni"),
    "avx512_core_fp16": _X86[:3],
    "avx10_1_512": _X86[:3],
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
            "its kernels were not compiled, which takes an x86-64 or 64-bit Arm CPU, a C compiler "
            "and Python's headers at install"
        ) from None
    kernels = list(_native.kernels())
    if not kernels:
        raise EngineUnavailableError("it needs a CPU with AVX2, or with Arm's dot products")
    for variable, caps in _CAPS.items():
        allowed = caps.get(os.environ.get(variable, "").lower(), _X86)
        kernels = [kernel for kernel in kernels if kernel in allowed or kernel not in _X86]
        if not kernels:
            raise EngineUnavailableError(f"it needs AVX2, which {variable} rules out")
    return kernels
