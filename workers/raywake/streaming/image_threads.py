"""Decodes photos in threads. Pillow releases the GIL, and no result is copied between processes."""

import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

MOST_THREADS = 8
AHEAD = 2  # results for each thread; a decoded photo can take 50 MB


def map_in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """As `map`, with the next few results computed while the caller works on one.

    The caller's thread is one of those that compute, whenever it would wait. A further thread would take the
    core from it while it has work of its own.
    """
    threads = _thread_count()
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads - 1, "raywake-decode") as pool:
        coming = deque[tuple[Any, Future[Any]]]()
        for item in items:
            coming.append((item, pool.submit(function, item)))
            if len(coming) > AHEAD * threads:
                yield _first_result(function, coming)
        while coming:
            yield _first_result(function, coming)


def _first_result(function: Callable[[Any], Any], coming: deque[tuple[Any, Future[Any]]]) -> Any:
    """Until it is ready, take over the items that no thread has begun."""
    for place in range(len(coming)):
        item, future = coming[place]
        if coming[0][1].done():
            break
        if future.cancel():
            coming[place] = item, (own := Future[Any]())
            try:
                own.set_result(function(item))
            except Exception as error:  # which is raised in its turn
                own.set_exception(error)
    return coming.popleft()[1].result()


def _thread_count() -> int:
    """This rank's share of the cores. A loader worker, which is a daemon, has others beside it."""
    if multiprocessing.current_process().daemon:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(MOST_THREADS, max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
