"""Loading a model again while the old one serves."""

import contextlib
import gc
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from functools import partial

from worker.delivery.model import Classifier
from worker.errors import StopError
from worker.pipeline.threads import Mailbox
from worker.settings.model import ModelSettings
from worker.telemetry.logs import describe_without_text
from worker.telemetry.metrics import Metrics

_log = logging.getLogger("worker")


def load_model(settings: ModelSettings) -> Classifier:
    """Imports torch only when it is called."""
    from worker.engines.load import load_classifier

    return load_classifier(settings)


class Reloader:
    def __init__(self, load: Callable[[], Classifier], metrics: Metrics) -> None:
        self.loading = False
        self._load = load
        self._metrics = metrics
        self._requests: queue.SimpleQueue[bool] = queue.SimpleQueue()  # safe in a signal handler

    def request(self) -> None:
        """Requests that come during a load add up to one more, which sees the newest files."""
        if self._requests.empty():
            self._requests.put(True)

    @contextlib.contextmanager
    def serving(self, mailbox: Mailbox, switch: Callable[[Classifier], None]) -> Iterator[None]:
        work = partial(self._serve, mailbox, switch)
        threading.Thread(target=work, name="reload", daemon=True).start()
        try:
            yield
        finally:
            self._requests.put(False)

    def _serve(self, mailbox: Mailbox, switch: Callable[[Classifier], None]) -> None:
        while self._requests.get():
            _log.info("Loading the model again")
            self.loading = True
            gc.collect()  # a model that was replaced earlier may still be held by its own cycles
            try:
                mailbox.post(partial(self._switch, switch, self._load()))
            except Exception as error:
                cause = str(error) if isinstance(error, StopError) else describe_without_text(error)
                _log.error("The new model is refused, and the old one goes on: %s", cause)
                self._metrics.model_reloads.labels("failed").inc()
            self.loading = False

    def _switch(self, switch: Callable[[Classifier], None], model: Classifier) -> None:
        switch(model)
        self._metrics.model_reloads.labels("ok").inc()
        identity = model.identity
        _log.info("Switched model", extra={"model": identity.name, "digest": identity.digest})
