"""Compares what a cluster has installed with what this Raywake needs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from raywake.errors import InputError
from raywake_service.jobs import probe


def _requirements(package: str, extra: str = "") -> Iterator[Requirement]:
    for requirement in map(Requirement, metadata.requires(package) or ()):
        marker, requirement.marker = requirement.marker, None
        if marker.evaluate({"extra": extra}) if marker else not extra:
            yield requirement


def check_ray(version: str) -> None:
    wanted = next(item.specifier for item in _requirements("raywake") if item.name == "ray")
    if not wanted.contains(version, prereleases=True):
        fix = f"Start the cluster with Ray {metadata.version('ray')}, as the images in docker/ do."
        raise InputError(f"The cluster runs Ray {version}, and Raywake needs ray{wanted}. {fix}")


@dataclass(frozen=True)
class ClusterEnv:
    """The report of `probe.py` from the head node."""

    python: str
    executable: str
    machine: str
    digest: str | None
    packages: Mapping[str, str]

    def check_python(self) -> None:
        wanted = metadata.metadata("raywake")["Requires-Python"]
        if not SpecifierSet(wanted).contains(self.python, prereleases=True):
            fix = "Start the cluster from a newer Python, as the images in docker/ do."
            raise InputError(f"The cluster runs Python {self.python}, and Raywake needs {wanted}. {fix}")

    @property
    def has_this_raywake(self) -> bool:
        return self.digest == probe.digest()

    def lacking(self) -> list[str]:
        """Requirements for pip. Ray itself cannot be replaced in a running cluster."""
        there = {canonicalize_name(name): version for name, version in self.packages.items()}
        needed = [*_requirements("raywake"), *_requirements("ray", "data"), *_requirements("ray", "train")]
        return sorted(
            {
                str(item)
                for item in needed
                if (version := there.get(canonicalize_name(item.name))) is None
                or not item.specifier.contains(version, prereleases=True)
                if item.name != "ray"
            }
        )
