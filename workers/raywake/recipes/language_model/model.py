"""A small decoder-only transformer over bytes or tokens, with rotary positions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BYTES = 256


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, freqs_cis: Tensor) -> Tensor:
        batch, length, _ = x.shape
        qkv = self.qkv(self.attention_norm(x))
        pairs = qkv.float().view(batch, length, 3, self.heads, -1, 2)
        q, k, v = _rotated(pairs, freqs_cis).flatten(-2).to(qkv.dtype).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)  # [batch, heads, length, channels]
        x = x + self.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        hidden = self.mlp_in(self.mlp_norm(x)).relu()
        return x + self.dropout(self.mlp_out(hidden * hidden))  # CUDA's autocast would run square() in fp32


def _rotated(pairs: Tensor, freqs_cis: Tensor) -> Tensor:
    """Each pair of channels is a complex number, turned by an angle that grows with the position."""
    if not torch.compiler.is_compiling():  # one operation, but Inductor compiles no complex numbers
        return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(freqs_cis))
    (real, imaginary), (cos, sin) = pairs.unbind(-1), freqs_cis.unbind(-1)
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)


class Transformer(nn.Module):
    freqs_cis: Tensor

    def __init__(
        self,
        width: int,
        layers: int,
        heads: int,
        context: int,
        dropout: float,
        vocabulary: int = BYTES,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=0.2)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary)
        self.to(dtype)  # before the angles, which stay in fp32
        pairs = width // heads // 2
        angles = torch.outer(torch.arange(context), 10_000 ** (-torch.arange(pairs) / pairs))
        angles = torch.stack([angles, angles, 0 * angles], dim=1).unsqueeze(2)  # values are not turned
        # [position, (q, k, v), head, pair, (cos, sin)]
        self.register_buffer("freqs_cis", torch.stack([angles.cos(), angles.sin()], dim=-1), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """[batch, length] tokens to [batch, length, vocabulary] logits of the next token."""
        x = self.embedding(tokens)
        freqs_cis = self.freqs_cis[: tokens.shape[1]].float()
        for block in self.blocks:
            x = block(x, freqs_cis)
        return self.head(self.norm(x))
