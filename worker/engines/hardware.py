"""What this process may use of the machine."""

import contextlib
import ctypes
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process is allowed on, within its control group's CPU quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    # Rounded up: a quota of 1.5 leaves a third of itself unused on one thread.
    return min([cores, *(math.ceil(quota) for quota in _cpu_quotas(root))])


def _cpu_quotas(root: Path) -> Iterator[float]:
    """In cores, for this process's group and each one above it, in cgroup v2 and v1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for mount in {controllers, "cpu"} if controllers else {""}:
            for level in (own, *own.parents):
                folder = root / "sys/fs/cgroup" / mount / level
                files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
                words = " ".join(_read(folder / file) for file in files).split()
                if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                    yield int(words[0]) / int(words[1])


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def use_torch_threads(threads: int) -> None:
    """torch keeps this count for each calling thread, so an engine sets it as it runs."""
    import torch

    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def restoring_torch_threads(threads: int | None = None) -> Iterator[None]:
    """It does not import torch. If the block does, torch is left with a thread for each core."""
    before = None
    if torch := sys.modules.get("torch"):
        before = torch.get_num_threads()
        use_torch_threads(threads or before)
    try:
        yield
    finally:
        if "torch" in sys.modules:
            use_torch_threads(before or usable_cores())


@contextlib.contextmanager
def limited_threads(threads: int | None) -> Iterator[int]:
    """Holds the tokenizer and torch to this many threads, by default one a core, and gives it."""
    threads = threads or usable_cores()
    # `tokenizers` sizes its pool once, at the first batch that this process gives it.
    os.environ["RAYON_NUM_THREADS"] = str(threads)
    with restoring_torch_threads(threads):
        yield threads


def may_have_gpu() -> bool:
    """Whether it is worth importing torch to ask. It needs NVIDIA's driver or AMD's."""
    try:
        return (
            "torch" in sys.modules or Path("/dev/kfd").exists() or bool(ctypes.CDLL("libcuda.so.1"))
        )
    except OSError:
        return False


def keep_freed_memory() -> None:
    """Stop glibc from handing each activation back to the kernel, to fault it in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def release_free_memory() -> None:
    """Hand back what loading used: the checkpoint, and the reference model."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
