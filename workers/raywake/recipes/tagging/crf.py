"""A linear-chain conditional random field over padded batches."""

import torch
from torch import Tensor, nn

ILLEGAL = -1e6  # finite, so that a tag set with no legal path for some length still gives its best one


class CRF(nn.Module):
    """A linear-chain conditional random field.

    Emissions are [batch, tokens, tags] of any float type, and each of `lengths` is at least 1.

    `moves` is the transition matrix, under the name that checkpoints store: `moves[i, j]` scores tag j
    after tag i. Its last row and column are for a sentence's start and end.
    """

    def __init__(self, tags: int) -> None:
        super().__init__()
        self.moves = nn.Parameter(torch.zeros(tags + 1, tags + 1))

    def forward(self, emissions: Tensor, lengths: Tensor, tags: Tensor) -> Tensor:
        """Each sentence's negative log-likelihood. Every sequence counts, so ill-formed gold tags train too.

        It is worked out in float64, which autocast leaves alone.
        """
        real = torch.arange(emissions.shape[1], device=lengths.device) < lengths[:, None]
        emissions = emissions.double().where(real[..., None], 0)
        moves = self.moves.double()
        return (_log_partition(emissions, moves, real) - _path_score(emissions, moves, real, tags)).float()

    @torch.no_grad()
    def decode(self, emissions: Tensor, lengths: Tensor, legal: Tensor | None = None) -> Tensor:
        """[batch, tokens]: the best tags, by Viterbi's algorithm. `legal` is a mask over `moves`."""
        moves = self.moves.float() if legal is None else self.moves.float().where(legal, ILLEGAL)
        steps = emissions.float().unbind(1)
        into = moves[:-1, :-1].T.contiguous()
        scores = [moves[-1, :-1] + steps[0]]
        pointers = []
        for step in steps[1:]:
            best, before = (scores[-1][:, None] + into).max(2)
            # Only differences matter, and these keep their precision in a sentence of any length.
            scores.append(best.sub_(best.amax(1, keepdim=True)).add_(step))
            pointers.append(before)
        last = torch.stack(scores)[lengths - 1, torch.arange(len(lengths), device=lengths.device)]
        end = (last + moves[:-1, -1]).argmax(1, keepdim=True)
        path = [end]
        for position in range(len(pointers), 0, -1):
            path.append(pointers[position - 1].gather(1, path[-1]).where(position < lengths[:, None], end))
        return torch.cat(path[::-1], 1)


def _path_score(emissions: Tensor, moves: Tensor, real: Tensor, tags: Tensor) -> Tensor:
    edge = len(moves) - 1
    path = nn.functional.pad(tags.where(real, edge), (1, 1), value=edge)
    counted = nn.functional.pad(real, (1, 0), value=True)  # up to the move to the end
    taken = moves.flatten().gather(0, (path[:, :-1] * len(moves) + path[:, 1:]).flatten()).view_as(counted)
    return emissions.gather(2, tags.where(real, 0)[..., None]).sum((1, 2)) + (taken * counted).sum(1)


def _log_partition(emissions: Tensor, moves: Tensor, real: Tensor) -> Tensor:
    """The forward algorithm on probabilities, rescaled at each token (Rabiner, 1989).

    A token then costs one small matrix product, where logarithms would take tags x tags exponentials. It
    is exact for emissions of any size, while the moves differ by less than about 300.
    """
    lengths = real.sum(1)
    peaks = emissions.detach().amax(2)
    peak = moves.detach().max()
    steps = (emissions - peaks[..., None]).exp().unbind(1)
    weights = (moves - peak).exp()
    inner = weights[:-1, :-1].contiguous()
    state = weights[-1, :-1]
    states: list[Tensor] = []
    scales = []
    for step in steps:
        state = (state @ inner if states else state) * step
        scales.append(state.detach().sum(1, keepdim=True))  # any constant will do, as it is multiplied back
        state = state / scales[-1]
        states.append(state)
    last = torch.stack(states)[lengths - 1, torch.arange(len(lengths), device=lengths.device)]
    taken_out = ((torch.cat(scales, 1).log() + peaks) * real).sum(1) + peak * (lengths + 1)
    return (last @ weights[:-1, -1]).log() + taken_out
