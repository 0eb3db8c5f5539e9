"""Examines each family in a fork of its own, so that a crash or a hang costs only that family."""

import contextlib
import gc
import multiprocessing
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait

from benchmarks.survey import groups
from benchmarks.survey.examine import findings
from benchmarks.survey.summary import Result
from benchmarks.survey.trace import describe


def examine_all(families: Sequence[groups.Family], jobs: int, time_limit: float) -> Iterator[Result]:
    """The results, in the order in which they are done."""
    _warm_up(families)
    waiting, running = deque(families), list[_Fork]()
    while waiting or running:
        while waiting and len(running) < jobs:
            running.append(_Fork(waiting.popleft(), time_limit))
        wait([fork.receiver for fork in running], timeout=min(fork.seconds_left() for fork in running))
        for fork in [fork for fork in running if fork.is_over()]:
            running.remove(fork)
            yield fork.finish()


def _warm_up(families: Sequence[groups.Family]) -> None:
    """Each fork inherits the imports and Inductor's patterns."""
    for group in dict.fromkeys(family.group for family in families):
        list(findings(groups.Family(group, groups.load(group).WARM_UP)))
    gc.freeze()  # or each fork would copy all the pages that the collector visits


def _send_findings(family: groups.Family, sender: Connection) -> None:
    """Each as it comes, so that a time-out keeps the earlier ones."""
    try:
        for finding in findings(family):
            sender.send(finding)
    except Exception as error:
        sender.send({"error": describe(error)})
    os._exit(0)


class _Fork:
    def __init__(self, family: groups.Family, time_limit: float) -> None:
        self.result: Result = {"group": family.group, "family": family.name, "stage": "start"}
        self.time_limit, self.start = time_limit, time.monotonic()
        self.receiver, sender = multiprocessing.Pipe(duplex=False)
        self.process = multiprocessing.get_context("fork").Process(target=_send_findings, args=(family, sender))
        self.process.start()
        sender.close()

    def seconds_left(self) -> float:
        return max(0.0, self.start + self.time_limit - time.monotonic())

    def is_over(self) -> bool:
        """Takes in the findings so far, and ends a process whose time is up."""
        with contextlib.suppress(EOFError):
            while self.receiver.poll():
                self.result |= self.receiver.recv()
            if self.seconds_left():
                return False
            self.result["error"] = f"not done in {self.time_limit:g} s"
            self.process.kill()
        return True

    def finish(self) -> Result:
        self.process.join()
        self.receiver.close()
        if self.process.exitcode:
            self.result.setdefault("error", f"the process ended with code {self.process.exitcode}")
        return self.result | {"seconds": round(time.monotonic() - self.start, 1)}
