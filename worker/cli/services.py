"""The commands that run until they are stopped. Each imports only what it needs."""

import json
import logging
import threading
from dataclasses import replace
from functools import partial
from signal import SIG_BLOCK, SIGHUP, SIGINT, SIGTERM, pthread_sigmask

from worker.cli import on_signal
from worker.config.commands import IncidentsOptions, RunOptions, WriteBackOptions
from worker.config.settings import Settings
from worker.errors import StopError

_WRITE_BACK_PORT, _INCIDENTS_PORT = 9465, 9466  # beside a worker's


def run(options: RunOptions, settings: Settings) -> int | None:
    if options.dry_run:
        from worker.cli.checks import dry_run

        dry_run(settings, options.dry_run, show_text=options.show_text)
        return None
    # Held back through the slow imports, until `serve` can answer them.
    pthread_sigmask(SIG_BLOCK, (SIGTERM, SIGINT, SIGHUP))

    from worker.engines import load_model
    from worker.runtime.process import Supervisor, serve
    from worker.runtime.service import Worker

    if settings.run.until is not None and settings.run.must_finish is None:
        # A job runner takes status 0 for a backfill that is complete.
        settings = replace(settings, run=replace(settings.run, must_finish=True))
    make_worker = partial(Worker, load=load_model)
    if settings.run.processes == 1:
        return serve(make_worker(settings))
    return Supervisor(settings, make_worker).run()


def write_back(options: WriteBackOptions, settings: Settings) -> None:
    from worker.runtime.write_back import WriteBack

    ends = options.until or options.dry_run
    settings = _with_default_port(settings, 0 if ends else _WRITE_BACK_PORT)
    writer = WriteBack(options, settings, lambda line: print(json.dumps(line), flush=True))
    try:
        with on_signal(SIGTERM, writer.stop.set), on_signal(SIGINT, writer.stop.set):
            if not writer.run() and ends:
                raise StopError("Stopped before the end. Run it again for the rest.")
    finally:
        if writer.outcomes:
            logging.getLogger("worker").info("Labels by outcome", extra=writer.outcomes)


def incidents(options: IncidentsOptions, settings: Settings) -> None:
    stop = threading.Event()
    with on_signal(SIGTERM, stop.set), on_signal(SIGINT, stop.set):
        from worker.reports.incidents import IncidentWatch

        IncidentWatch(options, _with_default_port(settings, _INCIDENTS_PORT), stop).run()


def _with_default_port(settings: Settings, port: int) -> Settings:
    telemetry = replace(settings.telemetry, http_port=port)
    return settings if "http_port" in settings.stated else replace(settings, telemetry=telemetry)
