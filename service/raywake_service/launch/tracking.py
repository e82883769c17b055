"""Has the run's sinks follow its training, which never waits for them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from raywake.errors import RaywakeError
from raywake.events import Message
from raywake.job import Job
from raywake_service.config.redaction import redacted_config
from raywake_service.launch.backend import Driver
from raywake_service.launch.resume import ResumePlan
from raywake_service.trackers.feeds import Feeds
from raywake_service.trackers.record import forget_trackers

LAST_SECONDS = 60.0  # for the trackers to catch up, once the run has ended
AFTER_SIGNAL_SECONDS = 10.0


@contextmanager
def tracked(job: Job, plan: ResumePlan, driver: Driver) -> Iterator[None]:
    """The block trains, and leaves the run's record true."""
    if plan.latest is None and not _is_tried_again(job, plan):
        forget_trackers(job.run)
    if job.rehearsal or not job.config.log.sinks:
        yield
        return
    config = redacted_config(job.config)
    with Feeds(job.run, job.config.log.sinks, config, plan.rollbacks, driver.display.emit) as feeds:
        try:
            yield
        finally:
            _finish(feeds, driver)


def _is_tried_again(job: Job, plan: ResumePlan) -> bool:
    """A run with no checkpoint takes any config and code. With other ones, it would log other curves."""

    def essence(config: dict[str, Any]) -> dict[str, Any]:
        return config | {"log": None, "workers": None, "run": config["run"]["seed"]}

    before = plan.previous
    return (
        before is not None
        and essence(before.config) == essence(redacted_config(job.config))
        and before.code == job.source_code().digests()
    )


def _finish(feeds: Feeds, driver: Driver) -> None:
    started = time.monotonic()

    def may_wait() -> bool:
        return time.monotonic() - started < (
            AFTER_SIGNAL_SECONDS if driver.signals.received else LAST_SECONDS
        )

    driver.display.waiting("Sending the rest to the trackers")
    with suppress(RaywakeError, OSError):  # it is not worth hiding how the run ended
        driver.lock.check()
        feeds.finish(may_wait)
    for problem in feeds.problems():
        driver.display.show(Message(problem, warning=True))
