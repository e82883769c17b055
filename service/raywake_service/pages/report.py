"""`raywake report`."""

import base64
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from raywake.errors import InputError
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import RECORD
from raywake_service.pages import views
from raywake_service.pages.curves import read_metrics
from raywake_service.pages.document import document
from raywake_service.pages.ordering import Sort, names_in_order
from raywake_service.pages.pictures import list_pictures, read_picture
from raywake_service.runs.run import StoredRun
from raywake_service.runs.sweep_record import SWEEP, SweepRecord

PICTURE_STEPS = 20  # of each name
PICTURE_BYTES = 20 * 10**6  # in one report


def write_report(locations: Sequence[str], output: str) -> StoragePath:
    target = StoragePath.at(output)
    if not target.name.lower().endswith((".html", ".htm")):
        raise InputError(f"-o: {target} is not the name of a page. Give one such as report.html.")
    runs = {run.path: run for run in _runs_at(locations)}.values()
    uses, summaries = Counter(run.folder.name for run in runs), []
    answers: dict[str, Any] = {}
    for run in runs:
        name = run.folder.name if uses[run.folder.name] == 1 else run.path
        summaries.append(views.Summary.of(name, run))
        answers[name] = {
            "": views.details(name, run).model_dump(),
            "/metrics": read_metrics(run.folder).model_dump(),
            "/logs": [log.model_dump() for log in views.stored_logs(run.folder)],
            **_picture_answers(run.folder, PICTURE_BYTES // len(runs)),
        }
    content = {
        "runs": [summary.model_dump() for summary in summaries],
        "orders": {sort: names_in_order(summaries, sort) for sort in get_args(Sort)},
        "answers": list(answers.items()),
    }
    target.parent.write(target.name, document(content).encode())
    return target


def _runs_at(locations: Sequence[str]) -> Iterator[StoredRun]:
    """A sweep's folder stands for its trials."""
    for location in locations:
        folder = StoragePath.at(location)
        has_trials = not folder.info().is_file and folder.has(SWEEP)
        trials = [folder / trial.name for trial in SweepRecord.read(folder).ranked()] if has_trials else []
        yield from [StoredRun(trial) for trial in trials if trial.has(RECORD)] or [StoredRun.at(location)]


def _picture_answers(run: StoragePath, most_bytes: int) -> dict[str, Any]:
    """As many pictures as fit, by route. Each name has an equal share of the bytes."""
    listed = list_pictures(run)
    answers: dict[str, Any] = {"/images": []}
    for pictures in listed:
        kept, room = [], most_bytes // len(listed)
        for step in _most_telling_first(pictures.steps)[:PICTURE_STEPS]:
            content = read_picture(run, pictures.key, step) or b""
            room -= len(content)
            if room < 0:
                break
            kept.append(step)
            text = base64.b64encode(content).decode()
            answers[f"/images/{pictures.key}/{step}"] = f"data:image/png;base64,{text}"
        left_out = len(pictures.steps) - len(kept)
        answers["/images"].append(pictures.model_dump() | {"steps": sorted(kept), "left_out": left_out})
    return answers


def _most_telling_first(steps: list[int]) -> list[int]:
    """The last, the first, the middle one, the quarters and so on: any start of this is evenly spread."""
    inner = sorted(range(1, len(steps) - 1), key=lambda at: -(at & -at))
    return list(dict.fromkeys(steps[at] for at in (-1, 0, *inner)))
