"""Tables of captions, as Flickr's sets, spreadsheets and pandas have them."""

import csv
import json

import numpy as np
import pytest

from raywake import InputError
from raywake.files import read_rows
from raywake.recipes.retrieval.captions import CaptionReader
from raywake.recipes.retrieval.pairs import match_images
from raywake.recipes.retrieval.settings import Settings

PAIRS = [("a.jpg", 'a sign, which says "stop"'), ("a.jpg", "red | white"), ("b.jpg", "a café; at night")]


@pytest.fixture
def read(tmp_path):
    reader = CaptionReader(None, lambda texts, **_: {"input_ids": [[0]] * len(texts)}, 9)

    def captions(text=None, name="captions.txt", **options):
        if text is not None:
            (tmp_path / name).write_text(text, "utf-8")
        return reader.read(str(tmp_path / name), **options)

    return captions


def pairs(captions):
    return [(caption.image, caption.words) for caption in captions]


@pytest.mark.parametrize(
    ("header", "row"),
    [("", "{0}#{2}\t{1}\n"), ("image_name| comment_number| comment\n", "{0}| {2}| {1}\n")],
    ids=["token", "results.csv"],
)
def test_flickrs_own_files(read, header, row):
    text = header + "".join(row.format(*pair, number) for number, pair in enumerate(PAIRS))
    assert pairs(read(text)) == pairs(read(text, needs_images=False)) == PAIRS


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("names", [["image", "caption"], ["", "Comment", "id", "Image Name"]], ids=len)
def test_what_a_csv_writer_wrote_under_a_header(read, tmp_path, names, delimiter, quoting):
    for wanted in (PAIRS, [*PAIRS, ("007", "two\nlines")]):
        rows = [pair if len(names) == 2 else (at, pair[1], at, pair[0]) for at, pair in enumerate(wanted)]
        with open(tmp_path / "captions.txt", "w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([names, *rows])
        assert pairs(read()) == pairs(read(needs_images=False)) == wanted


def test_without_a_header_quotes_mean_what_they_mean_to_read_rows(read, tmp_path):
    cells = {
        '"a sign that says ""stop"""': 'a sign that says "stop"',
        '"Hello" she said': '"Hello" she said',
        '"Yes" or "no"': '"Yes" or "no"',
        '"never closed': '"never closed',
        'a 7"': 'a 7"',
        '"a\ttab"': "a\ttab",
    }
    text = "".join(f"a.jpg\t{cell}\n" for cell in cells)
    assert [caption.words for caption in read(text)] == list(cells.values())
    (tmp_path / "a.tsv").write_text("image\tcaption\n" + text.replace('a 7"', "a 7"))
    shared = [row["caption"].replace("7", '7"') for _, row in read_rows(tmp_path / "a.tsv")]
    assert shared == list(cells.values())


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("image_name| comment_number| comment\n\na.jpg| 4   A dog .\n", "line 3: .*Add the missing bar"),
        ("image,caption\na.jpg,a cat\nb.jpg,a cat, grey\n", "line 3: it has 3 cells"),
        ("image,caption\na.jpg,a cat\nb.jpg,\n", "line 3: it has no caption"),
        ("a.jpg,a cat\n", "line 1: .*names its columns, such as image,caption"),
        ("a.jpg\t0\ta cat\n", "line 1: .*names its columns"),
        ("image,caption\n", "holds no caption"),
    ],
    ids=range(6),
)
def test_a_wrong_table_is_named(read, text, problem):
    with pytest.raises(InputError, match=f"captions.txt,? {problem}"):
        read(text)


def test_a_caption_finds_its_features_by_the_fullest_id(read):
    captions = read("a.jpg#0\tx\na.jpg#1\tx\n7.jpg#0\tx\nb#1\tx\n")
    found = match_images(captions, {"a.jpg#0", "a.jpg", "a", "7", "b#1"}, "f.tsv")
    assert [caption.image for caption in found] == ["a.jpg#0", "a.jpg", "7", "b#1"]
    with pytest.raises(InputError, match=r"line 3: the image '7\.jpg' is not in f\.tsv"):
        match_images(captions, {"a.jpg"}, "f.tsv")


def test_a_folder_may_hold_flickr8ks_file(tmp_path):
    for name in ("captions.txt", "captions.tsv"):
        (tmp_path / name).touch()
        assert Settings(data=str(tmp_path)).captions_of("train") == f"{tmp_path}/{name}"


@pytest.mark.parametrize("printed", [json.dumps, repr, lambda texts: str(np.array(texts))])
def test_a_list_in_a_cell_is_several_captions(read, tmp_path, printed):
    texts = [*(text for _, text in PAIRS), "it's a \\ and a 😀", "both ' and \" [1]"]
    with open(tmp_path / "captions.txt", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["raw", "sentids", "filename"], [printed(texts), [0, 1], "a.jpg"]])
    assert pairs(read()) == [("a.jpg", text) for text in texts]


def test_other_brackets_are_text_and_an_empty_list_is_no_caption(read):
    cells = ["[sic] a dog", "[1, 2]", "['a'] or ['b']", "[a dog]"]
    assert [item.words for item in read("".join(f"a.jpg\t{cell}\n" for cell in cells))] == cells
    with pytest.raises(InputError, match="line 1: it has no caption"):
        read("a.jpg\t[]\n")
