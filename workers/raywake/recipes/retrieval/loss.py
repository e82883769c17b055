"""Circle loss (Sun et al., CVPR 2020)."""

import torch
import torch.nn.functional as F
from torch import Tensor


def circle_loss(positive: Tensor, negatives: Tensor, counted: Tensor, margin: float, scale: float) -> Tensor:
    """log(1 + exp(positive's logit) * sum of exp(negatives' logits)), over the last dimension.

    A logit grows with its score's distance from the ideal, by a weight that gets no gradient. Where no
    negative is `counted`, the loss is 0.
    """
    pull = -scale * (1 + margin - positive.detach()).relu() * (positive - (1 - margin))
    push = scale * (negatives.detach() + margin).relu() * (negatives - margin)
    return F.softplus(pull + push.where(counted, torch.finfo(push.dtype).min / 2).logsumexp(-1))
