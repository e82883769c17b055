"""The tagging recipe's readers, lexicon, CRF and scores, against brute force and other libraries."""

import gzip
import itertools
import json
import re

import pytest
import torch
import torchcrf
from hypothesis import assume, given
from hypothesis import strategies as st
from seqeval import metrics as seqeval
from seqeval.scheme import IOB2, IOBES, Entities
from torch import nn

from harness import REPOSITORY
from raywake import InputError
from raywake.recipes.tagging import lexicon, results
from raywake.recipes.tagging.corpus import CorpusReader, Sentence
from raywake.recipes.tagging.crf import CRF
from raywake.recipes.tagging.model import BiLSTM, LexiconAdapter
from raywake.recipes.tagging.tags import TagSet
from raywake.recipes.tagging.trie import Trie

CONLL = "中 B-LOC\n国 E-LOC\n好 O\n\n我 S-PER\n"
SENTENCES = [(["中", "国", "好"], ["B-LOC", "E-LOC", "O"]), (["我"], ["S-PER"])]
JSONL = "".join(json.dumps({"text": text, "label": tags}) + "\n" for text, tags in SENTENCES)
VECTORS = "3 2\n中国 1 2\n美国 3 4\n好 5 6\n"


def saved(tmp_path, data, name="file.txt"):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return str(tmp_path / name)


@pytest.mark.parametrize(
    "data",
    [
        CONLL,
        "\ufeff" + CONLL.replace("\n", "\r\n"),
        CONLL.replace(" ", "\t"),
        "-DOCSTART- -X- O\n\n" + CONLL.replace("\n\n", "\n \n\n\n") + "\n\n",
        CONLL.replace(" ", "  NN "),
        CONLL.encode("utf-16"),
        gzip.compress(CONLL.encode(), mtime=0),
        JSONL + '{"text": [], "label": []}\n',
    ],
    ids=range(8),
)
def test_forms_of_one_corpus_read_alike(tmp_path, data):
    assert [(item.tokens, item.tags) for item in CorpusReader().tagged(saved(tmp_path, data))] == SENTENCES


@pytest.mark.parametrize(
    ("data", "line", "problem"),
    [
        (CONLL.replace("好 O", "好"), 3, "has 1 column, and most lines have 2"),
        (CONLL.replace("好 O", "好 X-LOC"), 3, "of no known form"),
        (CONLL.encode("gbk"), 1, "not UTF-8"),
        (JSONL.replace(', "O"', ""), 1, "3 tokens and 2 tags"),
        (JSONL + '{"text": ', 3, "not JSON"),
    ],
    ids=range(5),
)
def test_a_bad_corpus_is_refused_with_file_and_line(tmp_path, data, line, problem):
    path = saved(tmp_path, data)
    with pytest.raises(InputError, match=f"{re.escape(path)}, line {line}: .*{problem}"):
        TagSet.of(path, CorpusReader().tagged(path), None)


def test_a_tag_outside_the_listed_ones_is_refused(tmp_path):
    path, labels = saved(tmp_path, CONLL), saved(tmp_path, "O\nB-LOC\nE-LOC\n", "labels.txt")
    with pytest.raises(InputError, match="line 5: the tag 'S-PER' is unknown"):
        TagSet.of(path, CorpusReader().tagged(path), labels)


def source(vectors=None, words=None, most=None):
    return lexicon.LexiconFiles(words, vectors, most, False, "")


@pytest.mark.parametrize(
    "data",
    [
        VECTORS,
        VECTORS[4:],
        "\ufeff" + VECTORS.replace("\n", " \r\n\n"),
        gzip.compress(VECTORS.encode(), mtime=0),
    ],
    ids=range(4),
)
def test_the_lexicon_is_the_matched_words_with_their_vectors(tmp_path, data):
    found = source(saved(tmp_path, data)).build(["中国好"])
    assert (found.words, found.vectors.tolist()) == (["中国", "好"], [[1, 2], [5, 6]])
    assert source(saved(tmp_path, data), most=2).build(["中国好"]).words == ["中国"]


def test_a_word_list_takes_the_vectors_that_exist(tmp_path):
    found = source(saved(tmp_path, VECTORS), saved(tmp_path, "国好\n好\n", "words")).build(["中国好"])
    assert (found.words, found.vectors.tolist()) == (["国好", "好"], [[0, 0], [5, 6]])


def test_vectors_of_mixed_width_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"file\.txt, line 3: '美国' has 3 numbers, and line 1 gives 2"):
        source(saved(tmp_path, VECTORS.replace("3 4", "3 4 5"))).build(["中国好"])


def test_the_lexicon_is_cached_by_content(tmp_path, monkeypatch):
    source(saved(tmp_path, VECTORS)).cached(["中国好"], tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(lexicon.LexiconFiles, "build")
        assert source(saved(tmp_path, VECTORS, "copy")).cached(["中国好"], tmp_path).words == ["中国", "好"]
    changed = source(saved(tmp_path, VECTORS.replace("5", "7")))
    assert changed.cached(["中国好"], tmp_path).vectors[1, 0] == 7
    for entry in tmp_path.glob("lexicons-v1/*"):
        entry.write_bytes(entry.read_bytes()[:100])
    assert changed.cached(["中国好"], tmp_path).vectors[1, 0] == 7


@given(st.sets(st.text("abc", min_size=1, max_size=4)), st.text("abc", max_size=12), st.integers(1, 5))
def test_the_trie_finds_the_longest_words_that_cover_each_token(words, text, most):
    trie = Trie(words)
    for at, found in enumerate(trie.covering(list(text), most)):
        covering = {text[a:b] for a in range(at + 1) for b in range(at + 1, len(text) + 1)} & words
        assert {trie.words[word] for word in found} <= covering
        assert [len(trie.words[word]) for word in found] == sorted(map(len, covering), reverse=True)[:most]


def path_score(emissions, moves, path):
    steps = itertools.pairwise([-1, *path, -1])
    return sum(moves[a, b] for a, b in steps) + sum(emissions[at, tag] for at, tag in enumerate(path))


@pytest.mark.parametrize("size", [1, 300])
def test_the_crf_equals_an_enumeration_of_all_paths(size):
    crf, lengths = CRF(3), torch.tensor([4, 1, 3])
    nn.init.normal_(crf.moves, std=3)
    emissions, gold = (torch.randn(3, 4, 3) * size).requires_grad_(), torch.randint(3, (3, 4))
    legal = TagSet(["O", "B-X", "I-X"]).legal_moves()
    losses = []
    for row, length in enumerate(lengths.tolist()):
        paths = list(itertools.product(range(3), repeat=length))
        scores = torch.stack(
            [path_score(emissions[row].double(), crf.moves.double(), path) for path in paths]
        )
        losses.append(scores.logsumexp(0) - scores[paths.index(tuple(gold[row, :length].tolist()))])
        allowed = torch.tensor([(0, 2) not in itertools.pairwise([0, *path]) for path in paths])
        for mask, among in (None, scores), (legal, scores.where(allowed, -torch.inf)):
            assert tuple(crf.decode(emissions, lengths, mask)[row, :length].tolist()) == paths[among.argmax()]
    found, wanted, inputs = crf(emissions, lengths, gold), torch.stack(losses).float(), (emissions, crf.moves)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), inputs) for loss in (found, wanted)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_mixed_precision_the_crf_equals_pytorch_crf_in_float64(dtype):
    crf, peer = CRF(28), torchcrf.CRF(28, batch_first=True).double()
    moves = nn.init.normal_(crf.moves).detach().double()
    parts = moves[:-1, :-1], moves[-1, :-1], moves[:-1, -1]
    peer.load_state_dict(
        dict(zip(("transitions", "start_transitions", "end_transitions"), parts, strict=True))
    )
    emissions, gold = (torch.randn(2, 500, 28) * 50).to(dtype), torch.randint(28, (2, 500))
    with torch.autocast("cpu", dtype):
        loss, paths = (
            crf(emissions, torch.tensor([500, 500]), gold),
            crf.decode(emissions, torch.tensor([500] * 2)),
        )
    torch.testing.assert_close(loss, -peer(emissions.double(), gold, reduction="none").float())
    assert paths.tolist() == peer.decode(emissions.double())


def names_of(prefixes):
    return ["O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in ("PER.NAM", "LOC"))]


@pytest.mark.parametrize("prefixes", ["BI", "BIES", "BMES"])
@given(data=st.data())
def test_scores_equal_seqevals(prefixes, data):
    tag = st.sampled_from(names_of(prefixes))
    rows = data.draw(st.lists(st.lists(st.tuples(tag, tag), min_size=1, max_size=8), min_size=1, max_size=5))
    gold, found = ([[pair[side] for pair in row] for row in rows] for side in (0, 1))
    ours = results.scores(
        TagSet(names_of(prefixes)), zip([Sentence(t, t, []) for t in gold], found, strict=True)
    )
    gold, found = ([[name.replace("M-", "I-") for name in row] for row in side] for side in (gold, found))
    assert ours["accuracy"] == pytest.approx(seqeval.accuracy_score(gold, found))
    assume({*itertools.chain(*gold)} != {"O"})  # or seqeval's report fails
    report = seqeval.classification_report(gold, found, output_dict=True, zero_division=0)
    for kind, row in report.items():
        if kind not in ("macro avg", "weighted avg"):
            suffix = "" if kind == "micro avg" else f"/{kind}"
            mine = [ours[name + suffix] for name in ("precision", "recall", "f1")]
            assert mine == pytest.approx([row["precision"], row["recall"], row["f1-score"]])


@pytest.mark.parametrize(("prefixes", "scheme"), [("BI", IOB2), ("BIES", IOBES)])
def test_legal_sequences_are_those_that_seqevals_strict_mode_reads_whole(prefixes, scheme):
    names = names_of(prefixes)
    legal = TagSet(names).legal_moves()
    for path in itertools.product(range(len(names)), repeat=3):
        entities = Entities([[names[tag] for tag in path]], scheme).entities[0]
        is_whole = sum(entity.end - entity.start for entity in entities) == sum(map(bool, path))
        assert all(legal[a, b] for a, b in itertools.pairwise([-1, *path, -1])) == is_whole


def test_segmentation_and_part_of_speech_tags_give_spans():
    assert [span[:2] for span in TagSet(list("BMES")).spans("BMESBE")] == [(0, 3), (3, 4), (4, 6)]
    assert TagSet(["NN", "IN", "SYM"]).spans(["NN", "NN", "IN"]) == [(0, 1, "NN"), (1, 2, "NN"), (2, 3, "IN")]


def test_weibo_reads_as_its_notes_describe(need):
    folder = REPOSITORY.parent / "shared/data/weibo"
    need(folder.is_dir(), "needs the Weibo NER corpus")
    columns, lines = (CorpusReader().tagged(str(folder / name)) for name in ("test.char.bmes", "test.json"))
    assert [(item.tokens, item.tags) for item in columns] == [(item.tokens, item.tags) for item in lines]
    tags = TagSet.of("test", columns, str(folder / "labels.txt"))
    assert (len(columns), sum(len(tags.spans(item.tags)) for item in columns)) == (270, 418)


def test_the_adapter_equals_the_formula_worked_out_for_each_token():
    adapter, hidden, vectors = LexiconAdapter(4, 8, 0), torch.randn(3, 8), torch.randn(4, 4)
    nn.init.normal_(adapter.attention.bilinear)
    matches = torch.tensor([[1, 3, 0], [0, 0, 0], [2, 0, 0]])
    first, _, second = adapter.attention.project
    for state, row, found in zip(hidden, matches, adapter(hidden, vectors, matches), strict=True):
        words = second(first(vectors[row[row > 0]]).tanh())
        added = (state @ adapter.attention.bilinear @ words.T).softmax(0) @ words
        torch.testing.assert_close(found, adapter.norm(state + added))


def test_the_lstm_equals_torchs_on_a_packed_sequence():
    ours, theirs = BiLSTM(4, 3), nn.LSTM(4, 3, batch_first=True, bidirectional=True)
    back = {f"{name}_reverse": value for name, value in ours.back.state_dict().items()}
    theirs.load_state_dict(ours.ahead.state_dict() | back)
    inputs, lengths = torch.randn(3, 5, 4), torch.tensor([5, 3, 1])
    wanted = nn.utils.rnn.unpack_sequence(theirs(nn.utils.rnn.pack_padded_sequence(inputs, lengths, True))[0])
    for found, row in zip(ours(inputs, lengths), wanted, strict=True):
        torch.testing.assert_close(found[: len(row)], row)
