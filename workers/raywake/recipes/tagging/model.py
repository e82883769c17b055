"""The three taggers. All that is not the encoder is under `head`, so that one pattern sets its rate."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raywake.recipes.tagging.batches import SentenceBatch
from raywake.recipes.tagging.crf import CRF
from raywake.recipes.tagging.encoder import encode, layers_of

SPREAD = 0.02  # of new weights, as in BERT


class WordAttention(nn.Module):
    """The words that cover a token, projected and weighed."""

    def __init__(self, word_width: int, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Linear(word_width, width), nn.Tanh(), nn.Linear(width, width))
        self.bilinear = nn.Parameter(torch.randn(width, width) * SPREAD)

    def forward(self, hidden: Tensor, vectors: Tensor, matches: Tensor) -> Tensor:
        """Attend to `matches`, [..., max_words] rows of `vectors`. Each word is projected once a batch."""
        words = F.embedding(matches, self.project(vectors))
        present = matches > 0
        scores = (words * (hidden @ self.bilinear)[..., None, :]).sum(-1, dtype=torch.float32)
        # A token with no word gets even weights from the softmax, and none from the mask.
        weights = scores.where(present, torch.finfo(scores.dtype).min).softmax(-1) * present
        return (words * weights[..., None]).sum(-2)


class LexiconAdapter(nn.Module):
    def __init__(self, word_width: int, width: int, dropout: float) -> None:
        super().__init__()
        self.attention = WordAttention(word_width, width)
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(width, eps=1e-12)
        for part in self.attention.project[-1].parameters():  # so that the later layers get what they know
            nn.init.normal_(part, std=SPREAD / 10)

    def forward(self, hidden: Tensor, vectors: Tensor, matches: Tensor) -> Tensor:
        return self.norm(self.dropout(hidden + self.attention(hidden, vectors, matches)))


class BiLSTM(nn.Module):
    """Two LSTMs on padded input, the second on each sentence reversed in place.

    That equals one bidirectional LSTM on a packed sequence, without the packing.
    """

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.ahead, self.back = (nn.LSTM(inputs, width, batch_first=True) for _ in range(2))

    def forward(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        steps = torch.arange(inputs.shape[1], device=inputs.device)
        mirror = ((lengths[:, None] - 1 - steps) % len(steps))[..., None]
        back = self.back(inputs.take_along_dim(mirror, 1))[0].take_along_dim(mirror, 1)
        return torch.cat([self.ahead(inputs)[0], back], 2)


class TaggingHead(nn.Module):
    def __init__(
        self, width: int, tags: int, dropout: float, vectors: Tensor | None, lstm_width: int | None
    ) -> None:
        super().__init__()
        self.words = None if vectors is None else nn.Embedding.from_pretrained(vectors, False, padding_idx=0)
        self.adapters = nn.ModuleDict()  # by the number of the layer that each follows
        self.attention = self.lstm = None
        if vectors is not None and lstm_width:
            self.attention = WordAttention(vectors.shape[1], width)
            self.lstm = BiLSTM(2 * width, lstm_width)
            width = 2 * lstm_width
        self.dropout = nn.Dropout(dropout)
        self.emit = nn.Linear(width, tags)
        self.crf = CRF(tags)


class Tagger(nn.Module):
    """An encoder with a CRF head, in one of three forms.

    `lebert` has `adapter_layers`, `bert_word_lstm` has `lstm_width`, and `bert` has no `vectors`.
    """

    def __init__(
        self,
        encoder: Any,
        tags: int,
        dropout: float,
        vectors: Tensor | None = None,
        adapter_layers: Sequence[int] = (),
        lstm_width: int | None = None,
    ) -> None:
        super().__init__()
        width = encoder.config.hidden_size
        inner_dropout = getattr(encoder.config, "hidden_dropout_prob", 0.1)
        self.encoder = encoder
        self.head = TaggingHead(width, tags, dropout, vectors, lstm_width)
        self._layers = tuple(layers_of(encoder)) if adapter_layers else ()  # a tuple is not saved twice
        for number in adapter_layers:
            assert vectors is not None
            self.head.adapters[str(number)] = LexiconAdapter(vectors.shape[1], width, inner_dropout)

    def forward(self, batch: SentenceBatch) -> Tensor:
        """Emissions for the CRF: [sentences, longest, tags], in float32."""
        head = self.head
        vectors = None if head.words is None else head.words(batch.words)
        with ExitStack() as hooks:
            for number, adapter in head.adapters.items():
                adapt = partial(_after_layer, partial(adapter, vectors=vectors, matches=batch.matches))
                hooks.enter_context(self._layers[int(number) - 1].register_forward_hook(adapt))
            hidden = F.embedding(batch.places, encode(self.encoder, batch).flatten(0, 1))
        if head.attention is not None:
            matches = batch.matches.flatten(0, 1)[batch.places]
            hidden = torch.cat([hidden, head.attention(hidden, vectors, matches)], 2)
        with torch.autocast(hidden.device.type, enabled=False):  # many CPUs have no LSTM in half precision
            hidden = hidden.float()
            if head.lstm is not None:
                hidden = head.lstm(hidden, batch.lengths)
            return head.emit(head.dropout(hidden))


def _after_layer(adapt: Any, layer: nn.Module, inputs: Any, output: Any) -> Any:
    return adapt(output) if isinstance(output, Tensor) else (adapt(output[0]), *output[1:])
