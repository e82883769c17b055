"""A single-stream cross-encoder: one Hugging Face encoder reads a caption and an image together."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raywake import InputError
from raywake.recipes.common.encoders import PLAIN_BERTS
from raywake.recipes.retrieval.batches import PairBatch
from raywake.recipes.retrieval.settings import Settings

_TEXT_ROWS = "input_ids", "token_type_ids", "position_ids"


class ScoringHead(nn.Module):
    """The weights that the encoder does not bring, together so that one pattern sets their learning rate."""

    mean: Tensor
    deviation: Tensor

    def __init__(
        self, mean: list[float], deviation: float, embedded: int, hidden: int, dropout: float
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("deviation", torch.tensor(deviation))
        self.features, self.locations = nn.Linear(len(mean), embedded), nn.Linear(5, embedded)
        self.norm = nn.LayerNorm(embedded)
        self.dropout = nn.Dropout(dropout)
        self.pool_text, self.pool_image = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden)
        self.score = nn.Linear(hidden, 1)
        # Regions start no louder than words, and with what they show ahead of where they are.
        nn.init.constant_(self.norm.weight, 0.3)
        nn.init.normal_(self.locations.weight, std=0.02)

    def start_as_likeness(self, unmixed: bool) -> None:
        """Initialise the score as the likeness of the text's vector and the image's.

        This is not for use with a sigmoid: wrong pairs would be pushed down to the bias, and tie there.

        `unmixed` passes both vectors on as they are, which keeps what a sentence encoder has learnt.
        """
        if unmixed:
            nn.init.eye_(self.pool_text.weight)
            nn.init.zeros_(self.pool_text.bias)
        self.pool_image.load_state_dict(self.pool_text.state_dict())
        nn.init.constant_(self.score.weight, self.score.in_features**-0.5)
        nn.init.constant_(self.score.bias, -0.025 * self.score.in_features**0.5)

    def embed(self, features: Tensor, locations: Tensor) -> Tensor:
        """Embed regions, centred: after a ReLU, most of an image's vector is what all images share."""
        features = (features - self.mean) / self.deviation
        return self.dropout(self.norm(self.features(features) + self.locations(locations)))

    def forward(self, image: Tensor, text: Tensor) -> Tensor:
        """Score pairs in float32: in half precision many scores would tie."""
        with torch.autocast(text.device.type, enabled=False):
            product = self.pool_text(text.float()).relu() * self.pool_image(image.float()).relu()
            return self.score(self.dropout(product))[:, 0]


class _AlreadyEmbedded(nn.Module):
    def forward(self, *inputs: Any, inputs_embeds: Tensor | None = None, **others: Any) -> Tensor:
        return inputs[1] if inputs_embeds is None else inputs_embeds  # DistilBERT passes it by position


class CrossEncoder(nn.Module):
    """Scores pairs of a caption and an image.

    The encoder's embeddings are taken out of it, since regions must not get a word's position.
    """

    def __init__(self, encoder: Any, mean: list[float], deviation: float, settings: Settings) -> None:
        super().__init__()
        config = encoder.config
        if not isinstance(getattr(encoder, "embeddings", None), nn.Module):
            raise InputError(
                f"task.encoder: a {config.model_type} model cannot take regions. Choose another."
            )
        self.text_layers = count_text_layers(config, settings.joint_layers)
        self.by_mean = settings.pooling == "mean"
        embedded = config.hidden_size if self.text_layers else encoder.get_input_embeddings().embedding_dim
        self.text = _take_first(encoder, self.text_layers) if self.text_layers else encoder.embeddings
        self.encoder = encoder
        self.feature_dropout = nn.Dropout(settings.feature_dropout)
        self.head = ScoringHead(mean, deviation, embedded, config.hidden_size, settings.dropout)
        if not settings.sigmoid:
            self.head.start_as_likeness(unmixed=self.by_mean)
        encoder.embeddings = _AlreadyEmbedded()
        if config.model_type in PLAIN_BERTS and not self.by_mean:
            encoder.encoder.layer[-1].attention.output.register_forward_pre_hook(_pooled_only)

    def forward(self, batch: PairBatch) -> Tensor:
        """The scores before any sigmoid, in the shape of `batch.places`."""
        texts = dict(zip(_TEXT_ROWS, batch.texts, strict=False))
        if self.text_layers:
            tokens = self.text(**texts, attention_mask=self._mask(batch.words))[0]
        else:
            tokens = self.text(**texts)
        tokens = tokens.flatten(0, 1)
        regions = self.head.embed(self.feature_dropout(batch.features), batch.locations)
        table = torch.cat([torch.zeros_like(tokens[:1]), tokens, regions])
        pooled = [self._pool(table, stream, len(tokens)) for stream in batch.streams]
        scores = self.head(*torch.cat(pooled).unbind(1))
        return scores.gather(0, batch.places.flatten()).view_as(batch.places)

    def _mask(self, real: Tensor) -> Tensor:
        """Given a [rows, width] mask, transformers looks for padding in it, and so waits for a GPU."""
        if self.encoder.config.model_type not in PLAIN_BERTS:
            return real.long()
        return torch.where(real[:, None, None, :], 0, -torch.inf)

    def _pool(self, table: Tensor, stream: Tensor, last_token: int) -> Tensor:
        """[pairs, 2, hidden]: the image, then the text."""
        embedded = F.embedding(stream, table)
        hidden = self.encoder(inputs_embeds=embedded, attention_mask=self._mask(stream > 0))[0]
        if not self.by_mean:
            return hidden[:, :2]
        of_text = ((stream > 0) & (stream <= last_token))[..., None]
        return torch.stack([hidden[:, 0], (hidden * of_text).sum(1) / of_text.sum(1)], 1)


def count_text_layers(config: Any, joint_layers: int | None) -> int:
    """How many of the encoder's layers read a caption without an image."""
    count = max(config.num_hidden_layers - joint_layers, 0) if joint_layers else 0
    if count and config.model_type not in PLAIN_BERTS:
        raise InputError(
            f"task.joint_layers: the layers of a {config.model_type} model cannot be parted. Set it to null."
        )
    return count


def _take_first(encoder: Any, count: int) -> nn.Module:
    """Moves the first layers into an encoder of their own."""
    first = copy.deepcopy(encoder)
    del first.encoder.layer[count:], encoder.encoder.layer[:count]
    if hasattr(encoder, "embeddings_project"):  # ELECTRA's, which `first` has applied
        del encoder.embeddings_project
    return first


def _pooled_only(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Keep only the two pooled places after the last attention, which saves most of that layer's work."""
    return tuple(item[:, :2] for item in inputs)
