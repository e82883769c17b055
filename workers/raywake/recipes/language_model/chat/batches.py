"""Runs a Hugging Face model on rows of chats, so that no chat sees another."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raywake.recipes.common import hub
from raywake.recipes.language_model.chat.answers import Marked

PROBE_LENGTH = 4  # tokens in each of its two sequences


class ChatBatch(NamedTuple):
    inputs: Tensor  # [rows, length], padded at the end, where a causal model's earlier positions do not look
    positions: Tensor | None  # the same shape, from 0 in each sequence. None if each has a row of its own
    places: Tensor  # [targets]: those of the flattened inputs whose next token is learned
    targets: Tensor  # [targets]
    tokens_per_sample: float  # without padding


def collate(samples: Sequence[Sequence[Marked]], shares_rows: bool) -> ChatBatch:
    """Without `shares_rows`, the batch has the same sequences, each in a row of its own."""
    rows = samples if shares_rows else [[sequence] for sample in samples for sequence in sample]
    used = [sum(len(sequence.tokens) - 1 for sequence in row) for row in rows]
    inputs, positions, targets = np.zeros((3, len(rows), max(used)), np.int64)
    is_learned = np.zeros(inputs.shape, bool)
    for number, row in enumerate(rows):
        start = 0
        for tokens, learned in row:
            span = number, slice(start, start + len(tokens) - 1)
            inputs[span], targets[span], is_learned[span] = tokens[:-1], tokens[1:], learned[1:]
            positions[number, start:] = np.arange(inputs.shape[1] - start)  # padding goes on from the last
            start += len(tokens) - 1
    return ChatBatch(
        torch.from_numpy(inputs),
        torch.from_numpy(positions) if any(len(row) > 1 for row in rows) else None,
        torch.from_numpy(np.flatnonzero(is_learned)),
        torch.from_numpy(targets[is_learned]),
        sum(used) / len(samples),
    )


def answer_logits(model: Any, batch: ChatBatch) -> Tensor:
    """[targets, vocabulary]. The output layer is given only those places, which saves time and memory."""
    was_narrowed = False

    def narrow(_: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        nonlocal was_narrowed
        if not arguments or arguments[0].shape[:-1] != batch.inputs.shape:
            return None
        was_narrowed = True
        return arguments[0].flatten(0, 1).index_select(0, batch.places)[None], *arguments[1:]

    with ExitStack() as stack:
        # A hook, since the model may go on to scale or cap its logits.
        if (head := model.get_output_embeddings()) is not None:
            stack.enter_context(head.register_forward_pre_hook(narrow))
        logits = _logits(model, batch.inputs, batch.positions).flatten(0, 1)
    return logits if was_narrowed else logits.index_select(0, batch.places)


def _logits(model: Any, inputs: Tensor, positions: Tensor | None) -> Tensor:
    if positions is None:
        with hub.one_sequence_a_row():
            return model(input_ids=inputs, use_cache=False).logits
    with hub.packed_rows():
        return model(input_ids=inputs, position_ids=positions, use_cache=False).logits


def keeps_sequences_apart(model: Any) -> bool:
    """Whether the second sequence of a row has the logits that it has alone, and no gradient to the first.

    That fails for recurrent and convolutional layers, and for attention that makes its own mask or positions.
    """
    if (
        getattr(model, "_is_stateful", False)
        or "position_ids" not in inspect.signature(model.forward).parameters
    ):
        return False
    table, embedded = model.get_input_embeddings(), []
    # Random weights may embed the padding token, which is often among the first or last, as zeros.
    inputs = (torch.arange(2 * PROBE_LENGTH)[None] + len(table.weight) // 2) % len(table.weight)

    def keep(_: Any, arguments: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            alone = _logits(model, inputs[:, PROBE_LENGTH:], None)
        with torch.enable_grad(), table.register_forward_hook(keep):
            packed = _logits(model, inputs, torch.arange(PROBE_LENGTH).repeat(1, 2))[:, PROBE_LENGTH:]
            (gradient,) = torch.autograd.grad(packed.square().sum(), embedded[:1])
    except (RuntimeError, TypeError, ValueError, IndexError):  # it does not take such positions
        return False
    finally:
        model.train(was_training)
    is_same = (packed - alone).abs().max() <= 1e-3 * alone.abs().max()
    return bool(is_same and not gradient[:, :PROBE_LENGTH].any())
