"""Finds the lexicon's words in a sentence."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple


class Match(NamedTuple):
    start: int
    end: int  # after its last token
    word: int  # its place in `Trie.words`


class Trie:
    """A trie laid flat: the words are sorted, so a node is the place where those with its prefix begin.

    That takes no memory beyond the words.
    """

    def __init__(self, words: Iterable[str], joiner: str = "") -> None:
        """`joiner` stands between the tokens of a word."""
        self.words = sorted(set(words))
        self._joiner = joiner

    def matches(self, tokens: Sequence[str]) -> Iterator[Match]:
        words = self.words
        for start, prefix in enumerate(tokens):
            node = 0
            for end in range(start + 1, len(tokens) + 1):
                node = bisect_left(words, prefix, node)
                if node == len(words) or not words[node].startswith(prefix):
                    break
                if words[node] == prefix:
                    yield Match(start, end, node)
                prefix += self._joiner + "".join(tokens[end : end + 1])

    def covering(self, tokens: Sequence[str], most: int) -> list[list[int]]:
        """For each token, at most `most` of the words that cover it: the longest, and of those the first."""
        found: list[list[int]] = [[] for _ in tokens]
        for start, end, word in sorted(self.matches(tokens), key=lambda match: match.start - match.end):
            for words in found[start:end]:
                if len(words) < most and word not in words:
                    words.append(word)
        return found
