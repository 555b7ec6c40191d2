"""Results that only transformers can work out, kept so that the next start need not import it.

Every entry can be rebuilt, so a cache that is missing, read-only or damaged costs only time.
"""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

_FORMAT_VERSION = 2


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home) / "ticket-worker"


def cached(kind: str, key: bytes, compute: Callable[[], bytes]) -> bytes:
    versions = f"{_FORMAT_VERSION} {version('transformers')} {version('tokenizers')}"
    path = cache_folder() / f"{kind}-{hashlib.sha256(versions.encode() + key).hexdigest()[:32]}"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    content = compute()
    draft = path.with_name(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return content
