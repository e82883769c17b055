"""The tagging recipe reads corpora and vectors as people publish and save them."""

import csv
import io
import json
import re

import pytest

from harness import REPOSITORY, train
from raywake import InputError
from raywake.recipes.tagging.corpus import CorpusReader
from raywake.recipes.tagging.lexicon import LexiconFiles
from tagging_files import make_files

CONLLU = """\
# newdoc
# text = del 10 000
1-2|del|_|_|_|_|_|_|_|_
1|de|de|ADP|P|_|3|case|_|_
2|el|el|DET|D|_|3|det|_|_
2.1|es|ser|AUX|V|_|_|_|3:cop|_
3|10 000|10 000|NUM|N|_|0|root|_|SpaceAfter=No

#a comment
1|#|#|SYM|S|_|0|root|_|_

""".replace("|", "\t")
WORDS = [["de", "el", "10 000"], ["#"]]
UPOS = [["ADP", "DET", "NUM"], ["SYM"]]
TSV = "John\tB-PER\nsings\tO\n\nMary\tB-PER\n"
SENTENCES = [(["John", "sings"], ["B-PER", "O"]), (["Mary"], ["B-PER"])]


@pytest.fixture
def saved(tmp_path):
    def save(text, name="file.txt"):
        (tmp_path / name).write_bytes(text.encode())
        return str(tmp_path / name)

    return save


def pairs(sentences):
    return [(item.tokens, item.tags) for item in sentences]


@pytest.mark.parametrize(
    ("columns", "tags"), [((0, -1), UPOS), ((1, 3), UPOS), ((0, 4), [["P", "D", "N"], ["S"]])]
)
@pytest.mark.parametrize("name", ["a.conllu", "a.txt"])
def test_conllu_gives_words_and_their_parts_of_speech(saved, name, columns, tags):
    path, reader = saved(CONLLU, name), CorpusReader(*columns)
    assert pairs(reader.tagged(path)) == list(zip(WORDS, tags, strict=True))
    assert pairs(reader.to_tag(path, "auto", "words", ["O"])) == list(zip(WORDS, tags, strict=True))


def test_conllu_plus_names_its_columns(saved):
    path = saved("# global.columns = ID UPOS FORM NE\n1\tPROPN\tAnn\tB-PER\n")
    assert pairs(CorpusReader().tagged(path)) == [(["Ann"], ["PROPN"])]
    assert pairs(CorpusReader(0, 3).tagged(path)) == [(["Ann"], ["B-PER"])]


def test_conllu_without_tags_is_for_prediction_only(saved):
    path = saved("1\tHi" + "\t_" * 8 + "\n")
    assert pairs(CorpusReader().to_tag(path, "auto", "words", [])) == [(["Hi"], None)]
    with pytest.raises(InputError, match="line 1: the sentence has no UPOS tags"):
        CorpusReader().tagged(path)


def test_a_treebanks_words_spell_its_text(need):
    path = REPOSITORY.parent / "shared/cases/data/files/en_pud-head.conllu"
    need(path.is_file(), "needs the start of UD English-PUD")
    texts = re.findall(r"(?m)^# text = (.*)", path.read_text("utf-8"))
    sentences = CorpusReader().tagged(str(path))
    assert ["".join(item.tokens) for item in sentences] == [text.replace(" ", "") for text in texts]
    assert sentences[0].tags[:3] == ["PUNCT", "SCONJ", "ADJ"]


def test_a_run_learns_and_predicts_conllu(cli, tmp_path, saved):
    path = saved(CONLLU * 8, "ud.conllu")
    keys = f"task.train={path}", "task.model=bert", f"task.encoder={make_files(tmp_path)['encoder']}"
    run = train(tmp_path / "run", "tagging", *keys, "train.max_steps=1")
    assert cli("predict", run.path, path, "-o", tmp_path / "out.jsonl")[0] == 0
    first = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    assert (first["text"], first["gold"]) == (WORDS[0], UPOS[0])
    assert set(first["label"]) <= {*UPOS[0], *UPOS[1]}


@pytest.mark.parametrize(
    "text",
    [
        "# newdoc\n" + TSV,
        "# newpar\n" + TSV.replace("\t", " "),
        "# checked\n" + TSV,
        "# Made by us\n# in one day\n# and a night\n# or two\n" + TSV.replace("\t", " "),
        "#begin document (a); part 000\n" + TSV + "#end document\n",
        "token\ttag\n" + TSV,
        "Word\tNER tag\n\n" + TSV,
        "mot label\n" + TSV.replace("\t", " "),
        "\ufefftokens\tner_tags\n" + TSV.replace("Mary", "\ufefftokens\tner_tags\nMary"),
        "\ufeff" + TSV.replace("Mary", "\ufeffMary"),
        "\ufeff" + TSV.replace("\n\n", "\n\ufeff\n"),
        "".join("\ufeff" + json.dumps({"text": text, "label": tags}) + "\n" for text, tags in SENTENCES),
    ],
    ids=range(12),
)
def test_comments_headers_and_byte_order_marks_are_no_tokens(saved, text):
    assert pairs(CorpusReader().tagged(saved(text))) == SENTENCES


@pytest.mark.parametrize("first", ["# O", "#\tO", "#tbt HT", "\ufeff O", '"Hi"\tO', '"\tO', "word POS"])
def test_tokens_that_look_like_those_stay(saved, first):
    gap = "\t" if "\t" in first else " "
    found = CorpusReader().tagged(saved(f"\ufeff{first}\n's{gap}POS\n"))
    token, tag = first.split(gap)
    assert pairs(found) == [([token, "'s"], [tag, "POS"])]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_spreadsheets_quotes_are_removed(saved, quoting):
    rows = [("token", "tag"), ('"', "O"), ("Ann", "B-PER"), ("", ""), ('5"', "O")]
    csv.writer(text := io.StringIO(), delimiter="\t", quoting=quoting).writerows(rows)
    found = CorpusReader().tagged(saved(text.getvalue()))
    assert pairs(found) == [(['"', "Ann"], ["O", "B-PER"]), (['5"'], ["O"])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CONLLU.replace("\n\n#a comment", ""), "line 8: the ID is '1', where 4 is due"),
        (CONLLU.replace("\tdet\t_", ""), "line 5: .* has 8 of CoNLL-U's 10 columns"),
        ("1\tAnn\tB-PER\n2\tsat\tO\n", "line 1: the token column only numbers .* task.token_column"),
        ("tag\ttoken\nO\ta\n", "line 1: .*task.token_column=1 and task.tag_column=0"),
        ("token\ttag\tnote\na\tO\tseen\n", "line 1: .*task.token_column=0 and task.tag_column=1"),
        ("Our corpus\n\ntoken\ttag\n" + TSV, "line 3: this looks like a header"),
        ("#tbt\n" + TSV, "line 1: .* has 1 column"),
    ],
    ids=range(7),
)
def test_what_would_be_misread_is_refused(saved, text, message):
    with pytest.raises(InputError, match=rf"file\.txt, {message}"):
        CorpusReader().tagged(saved(text))


def test_vectors_that_were_cut_short_are_refused(saved):
    vectors, words = saved("4 2\nthe 1 2\ncat 5 6\n"), saved("2008 15\ncat 3\n", "words")
    for listed in (None, words):
        with pytest.raises(InputError, match=r"file\.txt, line 1: the header says 4 words, and there are 2"):
            LexiconFiles(listed, vectors, None, False, "").build([["cat"]])
    assert LexiconFiles(None, vectors, 2, False, "").build([["cat"]]).vectors.tolist() == [[5, 6]]
    assert LexiconFiles(words, None, None, False, "").build([["cat"]]).words == ["cat"]
