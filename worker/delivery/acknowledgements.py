"""Under at-least-once, which produced jobs may count as done."""

from collections import OrderedDict

from worker.delivery.job import Job


class Acknowledgements:
    """Jobs finish in the order in which they were produced.

    A job's records go to several partitions, so a later job can be acknowledged first. Were that
    committed, the next owner would repeat an ID's older result and skip its newer one.
    """

    def __init__(self) -> None:
        self._acknowledged: OrderedDict[Job, bool] = OrderedDict()

    def __len__(self) -> int:
        return len(self._acknowledged)

    def produced(self, job: Job) -> None:
        self._acknowledged[job] = False

    def acknowledged(self, job: Job) -> None:
        self._acknowledged[job] = True

    def withdraw(self, job: Job) -> None:
        """It was refused, and will be produced again."""
        del self._acknowledged[job]

    def take_finished(self) -> list[Job]:
        finished = []
        while next(iter(self._acknowledged.values()), False):
            finished.append(self._acknowledged.popitem(last=False)[0])
        return finished
