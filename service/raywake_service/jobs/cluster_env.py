"""Compares what a cluster has installed with what this Raywake needs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from raywake.errors import InputError
from raywake_service.jobs import probe


def _requirements(package: str, extra: str = "") -> Iterator[Requirement]:
    for requirement in map(Requirement, metadata.requires(package) or ()):
        marker, requirement.marker = requirement.marker, None
        if marker.evaluate({"extra": extra}) if marker else not extra:
            yield requirement


def _wanted(package: str) -> SpecifierSet:
    return next(item.specifier for item in _requirements("raywake") if item.name == package)


def _names_torch(pip: Sequence[str]) -> bool:
    requirements = [Requirement(line) for line in pip if not line.startswith("-")]
    return any(canonicalize_name(item.name) == "torch" for item in requirements)


def check_ray(version: str) -> None:
    wanted = _wanted("ray")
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

    def check_torch(self, pip: Sequence[str]) -> None:
        """An image's torch suits its driver and its other packages, so only the user may replace it."""
        wanted, version = _wanted("torch"), self._version_of("torch")
        # NVIDIA's images call their builds pre-releases, such as 2.9.0a0.
        if _names_torch(pip) or (version and wanted.contains(Version(version).base_version)):
            return
        here = Version(metadata.version("torch")).public
        raise InputError(
            f"The cluster has {f'torch {version}' if version else 'no torch'}, and Raywake needs "
            f"torch{wanted}. Start the cluster from an image that has it, such as those in docker/. Or have "
            f"each node download it, which is several GB, with --pip torch=={here}."
        )

    @property
    def has_this_raywake(self) -> bool:
        return self.digest == probe.digest()

    def lacking(self) -> list[str]:
        """Raywake's requirements that pip must install. Ray and torch are the cluster's to provide."""
        needed = [*_requirements("raywake"), *_requirements("ray", "data"), *_requirements("ray", "train")]
        return sorted(
            {
                str(item)
                for item in needed
                if (version := self._version_of(item.name)) is None
                or not item.specifier.contains(version, prereleases=True)
                if item.name not in ("ray", "torch")
            }
        )

    def for_pip(self, pip: Sequence[str]) -> list[str]:
        """All that pip is given. Unless `pip` names torch, it is pinned, so no package brings another."""
        packages, version = [*self.lacking(), *pip], self._version_of("torch")
        return (
            [*packages, f"torch=={version}"] if packages and version and not _names_torch(pip) else packages
        )

    def _version_of(self, package: str) -> str | None:
        there = {canonicalize_name(name): version for name, version in self.packages.items()}
        return there.get(canonicalize_name(package))
