"""`raywake report`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from raywake.errors import InputError
from raywake.storage.path import StoragePath
from raywake_service.pages import views
from raywake_service.pages.curves import read_metrics
from raywake_service.pages.document import document
from raywake_service.runs.run import StoredRun


def write_report(locations: Sequence[str], output: str) -> StoragePath:
    target = StoragePath.at(output)
    if not target.name.lower().endswith((".html", ".htm")):
        raise InputError(f"-o: {target} is not the name of a page. Give one such as report.html.")
    runs = {run.path: run for run in map(StoredRun.at, locations)}.values()
    uses, summaries = Counter(run.folder.name for run in runs), []
    answers: dict[str, Any] = {}
    for run in runs:
        name = run.folder.name if uses[run.folder.name] == 1 else run.path
        summaries.append(views.Summary.of(name, run).model_dump())
        answers[name] = {
            "": views.details(name, run).model_dump(),
            "/metrics": read_metrics(run.folder).model_dump(),
            "/logs": [log.model_dump() for log in views.stored_logs(run.folder)],
        }
    page = document({"runs": summaries, "answers": list(answers.items())})
    target.parent.write(target.name, page.encode())
    return target
