"""The command line. A command is a function of its options and the settings, which prints.
It fails by raising, or by giving a status if it has already said why.

This file imports little, because Ctrl-C gives a traceback until `main` has begun.
"""

import atexit
import contextlib
import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType

from worker.errors import RetryError, StopError

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Without `argv`, it is the process's entry point, and sets up signals and streams."""
    try:
        if argv is None:
            _prepare_process()
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except (StopError, RetryError) as error:  # only a worker waits for what is away
        print(f"ticket-worker: {error}", file=sys.stderr)
        return error.exit_status if isinstance(error, StopError) else 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader has seen enough (`| head`). Keep the flush at exit from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


@contextlib.contextmanager
def on_signal(number: int, react: Callable[[], object]) -> Iterator[None]:
    earlier = signal.signal(number, lambda *_: react())
    try:
        yield
    finally:
        signal.signal(number, earlier)


def _dispatch(argv: Sequence[str]) -> int:
    import logging
    import pkgutil

    from worker.cli.parser import COMMANDS, parse

    call = parse(argv)  # --help and --version end here

    from worker.runtime.logs import configure_logging

    configure_logging(call.settings.telemetry)
    for warning in call.warnings:
        logging.getLogger("worker").warning("%s", warning)
    command = pkgutil.resolve_name(f"worker.cli.{COMMANDS[call.command].function}")
    return command(call.options, call.settings) or 0


def _prepare_process() -> None:
    atexit.register(_skip_teardown)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as under `&` in a script
        signal.signal(signal.SIGINT, _interrupt)
    # The next file or socket to be opened would take a closed stream's number, and its output.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            null = os.open(os.devnull, os.O_RDWR)
            setattr(sys, name, open(null, mode, closefd=False))  # noqa: SIM115
    # An ID or a label may hold characters that the locale lacks.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]

    from worker.runtime.logs import use_lossy_stderr

    use_lossy_stderr()


def _skip_teardown() -> None:
    """Python would take torch's modules apart, object by object, before the process ends."""
    gc.collect()  # Kafka clients that are in cycles still end their threads
    if "triton" not in sys.modules:  # which would list its frozen objects as leaks
        gc.freeze()


def _interrupt(_: int, frame: FrameType | None) -> None:
    """Inside an import, libraries turn KeyboardInterrupt into other errors, or swallow it."""
    while frame:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            os._exit(_INTERRUPTED)
        frame = frame.f_back
    raise KeyboardInterrupt
