"""A set of tags: where it comes from, which sequences are legal, and the entities that one spells."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from raywake import InputError
from raywake.recipes.common.parsing import line_error
from raywake.recipes.tagging.sentences import Sentence, lines_of

# BMES and BILOU are BIOES under other letters.
_ROLES = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S"}
_PREFIXED = re.compile(r"(?i)O|([BIMELSU])(?:[-_](.+))?")
_SURELY_PREFIXED = re.compile(r"(?i)[BI][-_].+")
NO_TYPE = "_"  # as in word segmentation


class Span(NamedTuple):
    start: int
    end: int  # after its last token
    type: str


class Tag(NamedTuple):
    role: str  # B, I, E, S or O
    type: str

    def continues(self, before: "Tag") -> bool:
        return self.role in "IE" and before.role in "BI" and self.type == before.type


OUTSIDE = Tag("O", "")


@dataclass(frozen=True)
class TagSet:
    names: Sequence[str]
    starts_inside: bool = False  # IO and IOB1, where an entity's first tag may be an I

    @classmethod
    def of(cls, location: str, sentences: Sequence[Sentence], listed: str | None) -> "TagSet":
        """The tags in the file `listed`, in its order; else those of the training sentences, sorted."""
        if listed:
            found = [(line.split()[0], number) for number, line in lines_of(listed) if line.strip()]
        else:
            found = sorted(
                pair for item in sentences for pair in zip(item.tags or (), item.lines, strict=True)
            )
        first_lines: dict[str, int] = {}
        for name, number in found:
            first_lines.setdefault(name, number)
        tags = cls(list(first_lines))
        if len(tags.names) < 2:
            raise InputError(f"{listed or location} has only the tags {tags.names}, and needs at least two.")
        for name, number in first_lines.items():
            if tags.are_prefixed and not _PREFIXED.fullmatch(name):
                fix = "The others are O, or B-, I-, M-, E- or S- and a type. Correct it"
                raise line_error(
                    listed or location, number, f"the tag {name!r:.60} is of no known form. {fix}"
                )
        tags.check(location, sentences)
        roles = [
            tag.role
            for item in sentences
            for before, tag in pairwise([OUTSIDE, *tags.parse(item.tags or ())])
            if not tag.continues(before)
        ]
        return cls(tags.names, roles.count("I") > roles.count("B"))

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    @cached_property
    def are_prefixed(self) -> bool:
        """Whether tags mark spans, as B-PER does. With tags such as NN and VB, each token stands alone."""
        bare = set("".join(self.names).upper()) <= set("BIMESO") and max(map(len, self.names)) == 1
        return bare or any(map(_SURELY_PREFIXED.fullmatch, self.names))

    @cached_property
    def _tags(self) -> dict[str, Tag]:
        def parse(name: str) -> Tag:
            parts = _PREFIXED.fullmatch(name)
            if not (self.are_prefixed and parts):
                return OUTSIDE if name == "O" else Tag("S", name)
            return Tag(_ROLES[parts[1].upper()], parts[2] or NO_TYPE) if parts[1] else OUTSIDE

        return {name: parse(name) for name in self.names}

    @property
    def types(self) -> list[str]:
        return sorted({tag.type for tag in self._tags.values() if tag != OUTSIDE})

    def parse(self, names: Iterable[str]) -> list[Tag]:
        return [self._tags[name] for name in names]

    def check(self, location: str, sentences: Sequence[Sentence]) -> None:
        for sentence in sentences:
            for name, number in zip(sentence.tags or (), sentence.lines, strict=True):
                if name not in self.numbers:
                    fix = "Correct it, or train with a task.labels file that lists it and all other tags"
                    raise line_error(location, number, f"the tag {name!r:.60} is unknown. {fix}")

    def spans(self, names: Iterable[str]) -> list[Span]:
        """The entities, as conlleval and seqeval read them: a tag that continues none starts one."""
        spans: list[Span] = []
        for position, (before, tag) in enumerate(pairwise([OUTSIDE, *self.parse(names)])):
            if tag.continues(before):
                spans[-1] = spans[-1]._replace(end=position + 1)
            elif tag != OUTSIDE:
                spans.append(Span(position, position + 1, tag.type))
        return spans

    def legal_moves(self) -> Tensor:
        """A [from, to] mask of legal transitions. After the tags, one more place is a sentence's ends."""
        tags = [*self._tags.values(), OUTSIDE]
        marks_ends = any(tag.role == "E" for tag in tags)

        def is_legal(before: Tag, tag: Tag) -> bool:
            left_open = marks_ends and before.role in "BI"
            lacks_start = tag.role in "IE"
            return self.starts_inside or tag.continues(before) or not (left_open or lacks_start)

        return torch.tensor([[is_legal(before, tag) for tag in tags] for before in tags])
