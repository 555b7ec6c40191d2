"""C for the loops that every ticket goes through. Each has a Python twin with the same results."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from worker.speedups import _loops as loops
else:
    try:
        from worker.speedups import _loops as loops
    except ImportError:  # it was installed without a compiler
        loops = None

__all__ = ["loops"]
