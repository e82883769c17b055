"""The program of a sink's process. It imports neither torch nor Ray, and ends at its first error."""

import json
import os
import sys
import threading
import time
import traceback
from pkgutil import resolve_name
from queue import Empty, SimpleQueue

from raywake.errors import RaywakeError
from raywake_service.trackers.messages import PROBLEM, Ending, Order

FOLLOW_SECONDS = 2.0
WATCH_SECONDS = 0.1


def main() -> None:
    order = Order(**json.loads(sys.stdin.readline()))
    endings: SimpleQueue[Ending] = SimpleQueue()
    threading.Thread(target=_end_with, args=(order.driver,), daemon=True).start()
    threading.Thread(target=_receive, args=(endings,), daemon=True).start()
    try:
        _send(order, endings)
    except Exception as error:
        traceback.print_exc()
        print(f"\n{PROBLEM}{' '.join(_summary(error).split())}", flush=True)
        os._exit(1)  # a tracker's exit handlers would wait for its server


def _send(order: Order, endings: SimpleQueue[Ending]) -> None:
    from raywake_service.trackers.sender import Sender  # late: the driver is watched meanwhile

    sys.path[:0] = [place for place in order.import_path if place not in sys.path]
    sender = Sender(order, resolve_name(order.sink_class)())
    while True:
        sender.follow()
        try:
            ending = endings.get(timeout=FOLLOW_SECONDS)
        except Empty:
            continue
        return sender.finish(ending)


def _summary(error: Exception) -> str:
    """HTTP clients bury a failed connection under several errors of their own."""
    if isinstance(error, RaywakeError):
        return str(error)
    first: BaseException = error
    while earlier := first.__cause__ or first.__context__:
        first = earlier
    shown = first if isinstance(first, OSError) else error
    return f"{type(shown).__name__}: {shown}"


def _receive(endings: SimpleQueue[Ending]) -> None:
    if line := sys.stdin.readline():
        endings.put(Ending(**json.loads(line)))


def _end_with(driver: int) -> None:
    """The next driver must not find this process still sending. A closed pipe would not tell of the death,
    since the driver's forked children hold it open."""
    while os.getppid() == driver:
        time.sleep(WATCH_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    main()
