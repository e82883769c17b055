"""Reads CoNLL columns: a token a line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice

from raywake.recipes.common.parsing import line_error
from raywake.recipes.tagging.sentences import Line, Sentence

COLUMN = re.compile(r"[^ \t]+")  # other white space, such as U+3000, may be a token
_NO_TOKEN = re.compile(r"[ \t]*(-DOCSTART-.*|# \S+ = .*|# new(doc|par)\b.*|#(begin|end) document\b.*)?")
_QUOTED = re.compile(r'"([^"]|"")*"')
TITLE_LINES = 3  # the most above a header, for it to be noticed
# What a header calls the columns.
_TOKEN_NAME = re.compile(r"(?i)(token|word|form|text|char|character)s?")
_TAG_NAME = re.compile(r"(?i)(\w+[ _-])?(tags?|labels?|ner|[ux]?pos|bio|iob|chunk|class|entity)")


def read_columns(
    location: str, lines: Sequence[Line], token_column: int, tag_column: int, needs_tags: bool
) -> list[Sentence]:
    """The sentences, without comments and a header. Without `needs_tags`, a line may be a token alone."""
    lines = _unquoted(lines)
    filled = [line for _, line in lines if not _NO_TOKEN.fullmatch(line)]
    if not filled:
        return []
    plain = [line for line in filled if not line.startswith("#")] or filled
    widths = Counter(len(COLUMN.findall(line)) for line in plain)
    # A line that has lost its tag is far likelier than one that has gained a column.
    width = max(widths, key=lambda count: (count > 1 or not needs_tags, widths[count], -count))
    has_tags = needs_tags or width > 1
    blocks = list(_blocks(lines, width, by_tabs=all("\t" in line for line in plain)))
    if not blocks:
        return []
    if has_tags:
        _check_columns(location, blocks[0][0][0], width, token_column, tag_column)
        blocks = _without_header(location, blocks, width, token_column, tag_column)
    sentences = []
    for block in blocks:
        rows = {number: _checked_cells(location, number, line, width) for number, line in block}
        tags = [row[tag_column] for row in rows.values()] if has_tags else None
        sentences.append(
            Sentence([row[token_column if has_tags else 0] for row in rows.values()], tags, [*rows])
        )
    if width > 2:
        _refuse_numbering(location, sentences)
    return sentences


def _blocks(lines: Sequence[Line], width: int, by_tabs: bool) -> Iterator[list[Line]]:
    """Each sentence's lines, without the comments that precede it."""
    for is_gap, group in groupby(lines, lambda item: bool(_NO_TOKEN.fullmatch(item[1]))):
        block = [] if is_gap else list(group)
        start = next(
            (at for at, (_, line) in enumerate(block) if not _is_comment(line, width, by_tabs)), None
        )
        if start is not None:
            yield block[start:]


def _is_comment(line: str, width: int, by_tabs: bool) -> bool:
    """`#` and hashtags are tokens too, so a comment is a line that is not laid out as a token's is."""
    if not line.startswith("#") or len(COLUMN.findall(line)) == 1:
        return False
    return (by_tabs and "\t" not in line) or _cells(line, width) is None


def _without_header(
    location: str, blocks: list[list[Line]], width: int, token_column: int, tag_column: int
) -> list[list[Line]]:
    """A first line is a header if it names the columns. Files that were joined repeat it."""
    first = list(islice(chain.from_iterable(blocks), TITLE_LINES + 1))
    for number, header in first:
        names = header.strip(" \t").split("\t") if "\t" in header else COLUMN.findall(header)
        tokens = [column for column, name in enumerate(names) if _TOKEN_NAME.fullmatch(name.strip())]
        tags = [column for column, name in enumerate(names) if _TAG_NAME.fullmatch(name.strip())]
        is_first = number == first[0][0]
        if len(names) == width and tags and (tokens or (is_first and tag_column % width in tags)):
            break
    else:
        return blocks
    rest = [[item for item in block if item[1] != header] for block in blocks]
    rows = (_cells(line, width) for block in rest for _, line in block)
    if any(row and row[tags[-1]] == names[tags[-1]] for row in rows):  # it is a tag, such as POS
        return blocks
    if not is_first:
        raise line_error(location, number, "this looks like a header. Remove the lines above it")
    if tokens and (token_column, tag_column) == (0, -1) and not (0 in tokens and width - 1 in tags):
        fix = f"Say which to read, as with task.token_column={tokens[0]} and task.tag_column={tags[-1]}"
        raise line_error(location, number, f"the header has the columns {', '.join(names):.200}. {fix}")
    return list(filter(None, rest))


def _unquoted(lines: Sequence[Line]) -> Sequence[Line]:
    """A table without the quotes that a spreadsheet or pandas has put around its cells.

    Those programs leave no quote bare, and quote a cell if it holds a quote, or else a cell in every row.
    """
    rows = [line for _, line in lines if line.strip('" \t') and not _NO_TOKEN.fullmatch(line)]
    rows = [line for line in rows if "\t" in line or not line.startswith("#")]
    quoted = [cell for line in rows if '"' in line for cell in line.split("\t") if '"' in cell]
    if not (quoted and all("\t" in line for line in rows) and all(map(_QUOTED.fullmatch, quoted))):
        return lines
    if not (all('"' in cell[1:-1] for cell in quoted) or all('"' in line for line in rows)):
        return lines
    return [(number, "\t".join(map(_content, line.split("\t")))) for number, line in lines]


def _content(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell


def _check_columns(location: str, number: int, width: int, token: int, tag: int) -> None:
    if not (-width <= token < width and -width <= tag < width and (token - tag) % width):
        fix = "Put a space or tab between token and tag, or set task.token_column and task.tag_column"
        raise line_error(location, number, f"lines have {_count_columns(width)}. {fix}")


def _refuse_numbering(location: str, sentences: Sequence[Sentence]) -> None:
    def counts(tokens: list[str]) -> bool:
        return any(tokens == list(map(str, range(first, first + len(tokens)))) for first in (0, 1))

    if all(counts(item.tokens) for item in sentences) and any(len(item.tokens) > 1 for item in sentences):
        fix = (
            "Set task.token_column to that of the tokens, such as 1, and task.tag_column to that of the tags"
        )
        raise line_error(location, sentences[0].lines[0], f"the token column only numbers the tokens. {fix}")


def _cells(line: str, width: int) -> list[str] | None:
    cells = COLUMN.findall(line)
    if len(cells) == width:
        return cells
    if len(cells) == width - 1 and line.startswith(("  ", " \t")):  # the token is a space
        return [" ", *cells]
    by_tabs = [cell.strip(" ") for cell in line.strip(" \t").split("\t")]
    if len(by_tabs) == width > 1 and all(by_tabs) and " " not in by_tabs[-1]:  # the token has a space in it
        return by_tabs
    return None


def _checked_cells(location: str, number: int, line: str, width: int) -> list[str]:
    if (cells := _cells(line, width)) is not None:
        return cells
    found = f"{line!r:.60} has {_count_columns(len(COLUMN.findall(line)))}, and most lines have {width}"
    raise line_error(location, number, f"{found}. Give each token one line, with all the columns")


def _count_columns(count: int) -> str:
    return f"{count} columns" if count > 1 else f"{count} column"
