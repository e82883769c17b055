"""The one HTML document that all the pages are in."""

import base64
import hashlib
import json
from importlib import resources
from string import Template
from typing import Any

from raywake.storage.path import finite_json

# They share one scope. Each uses only those before it.
SCRIPTS = (
    *("elements", "text", "messages", "api", "visit"),
    *("axes", "lines", "drawing", "plot", "charts", "pictures", "downloads", "tables", "trials", "actions"),
    *("list_page", "run_page", "compare_page", "app"),
)


def document(answers: dict[str, Any] | None = None) -> str:
    """The HTML, whose content security policy lets only its own script and style run.

    With `answers`, which are the API's responses by route, the page needs no server.
    """
    files = resources.files(__package__)
    script = "\n".join((files / "scripts" / f"{name}.js").read_text("utf-8") for name in SCRIPTS)
    style = (files / "style.css").read_text("utf-8")
    policy = f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data: blob:"
    policy += "; base-uri 'none'; form-action 'none'"
    if answers is None:
        policy += "; connect-src 'self'"
    return Template((files / "index.html").read_text("utf-8")).substitute(
        policy=policy,
        style=style,
        script=script,
        answers=json.dumps(finite_json(answers), separators=(",", ":")).replace("<", "\\u003c"),
    )


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
