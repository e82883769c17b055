"""Rows of several chats, against each chat run alone."""

from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from chat_files import tiny_model
from raywake.recipes.language_model.chat import batches, packing
from raywake.recipes.language_model.chat.answers import Marked


def samples():
    draw = np.random.default_rng(0)
    rows = [[9, 2, 14], [6, 7], [11]]
    return [[Marked(draw.integers(3, 320, n), np.arange(n) >= n // 2) for n in row] for row in rows]


def alone(model):
    """The summed loss that transformers gives for each sequence by itself."""
    total = 0
    for tokens, learned in (sequence for row in samples() for sequence in row):
        labels = torch.tensor(np.where(learned, tokens, -100))[None]
        total += model(input_ids=torch.tensor(tokens)[None], labels=labels).loss * int(learned.sum())
    return total


def together(model, shares_rows):
    batch = batches.collate(samples(), shares_rows)
    assert (len(batch.inputs), batch.tokens_per_sample) == (3 if shares_rows else 6, 43 / 3)
    return F.cross_entropy(batches.answer_logits(model, batch), batch.targets, reduction="sum")


@pytest.mark.parametrize(
    ("kind", "attention"), [*product(["llama", "gpt2", "mistral"], ["eager", "sdpa"]), ("gemma2", "eager")]
)
def test_a_packed_row_has_the_loss_and_gradients_of_its_chats_alone(kind, attention):
    model = tiny_model(kind, attention)
    assert batches.keeps_sequences_apart(model)
    found, expected = (
        [loss, *torch.autograd.grad(loss, list(model.parameters()))]
        for loss in (together(model, True), alone(model))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["bloom", "mamba", "lfm2"])
def test_a_model_that_mixes_the_chats_of_a_row_is_found_out(kind):
    model = tiny_model(kind)
    assert not batches.keeps_sequences_apart(model)
    torch.testing.assert_close(together(model, False), alone(model))
    assert abs(together(model, True) - alone(model)) > 1e-2


@pytest.mark.parametrize(("low", "high"), [(20, 200), (10, 1000), (250, 400), (600, 700)])
def test_the_default_context_gives_full_rows_with_each_chat_once(low, high):
    lengths = np.random.default_rng(0).integers(low, high, 2000)
    context = packing.default_context(lengths, lengths.max(), 8192, is_packed=True)
    rows = packing.pack(lengths, context)
    assert sorted(number for row in rows for number in row) == list(range(2000))
    assert max(lengths[row].sum() for row in rows) <= context
    assert lengths.sum() / (len(rows) * context) >= 0.95


def test_the_rows_that_stored_runs_rely_on():
    assert packing.pack(np.array([3, 7, 5, 2, 5, 8, 1, 3]), 10) == [[0, 1], [2, 4], [3, 5], [6, 7]]
