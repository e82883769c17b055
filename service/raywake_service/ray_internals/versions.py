"""The newest Ray whose private parts are known. The oldest is in pyproject.toml."""

from packaging.version import Version

NEWEST_TESTED = 2, 61


def untested_warning(version: str) -> str | None:
    if Version(version).release[:2] <= NEWEST_TESTED:
        return None
    newest = ".".join(map(str, NEWEST_TESTED))
    return f"Raywake has not been tested with Ray {version}. If the job fails inside Ray, use Ray {newest}."
