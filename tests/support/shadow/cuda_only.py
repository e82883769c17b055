"""Stand-ins for torch's functions that have only a CUDA kernel: those of a synchronised BatchNorm."""

import torch


def _others(x):
    return [dim for dim in range(x.ndim) if dim != 1]


def _along(values, x):
    return values.view(1, -1, *[1] * (x.ndim - 2))


def _wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(_wide(x), _others(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    total, counts = counts.sum(), counts[:, None]
    mean = (counts * means).sum(0) / total
    squares = (counts * (invstds**-2 - eps + (means - mean) ** 2)).where(counts > 0, 0).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((squares / (total - 1)).to(running_var.dtype), momentum)
    return mean, (squares / total + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    scale = invstd if weight is None else invstd * weight
    output = (x - _along(mean, x)) * _along(scale, x)
    return (output if bias is None else output + _along(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(grad, x, mean, invstd, weight, for_input, for_weight, for_bias):
    total, product = _wide(grad).sum(_others(x)), (grad * (x - _along(mean, x))).sum(_others(x))
    sums = (total, product) if for_input else (None, None)
    return *sums, product * invstd if for_weight else None, total.clone() if for_bias else None


def batch_norm_backward_elemt(grad, x, mean, invstd, weight, total, product, counts):
    count, scale = counts.sum(), invstd if weight is None else invstd * weight
    centred = grad - _along(total / count, x) - (x - _along(mean, x)) * _along(invstd**2 * product / count, x)
    return (centred * _along(scale, x)).to(x.dtype)


STAND_INS = {name: function for name, function in globals().items() if name.startswith("batch_norm_")}
