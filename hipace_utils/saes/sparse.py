"""The encoding and loss of TopK, Matryoshka and Archetypal SAEs, for toy and real ones alike.

Leading axes are free, so many toy models train as one batch. Toys use dense products. Real
dictionaries use the sparse ones here, whose gradients touch only the latents that fire.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from hipace_utils.saes.kernels import chosen_products, top_products


@contextmanager
def learning(device: torch.device) -> Iterator[None]:
    """Gradients in full precision, whatever mode the caller is in."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


class Code(NamedTuple):
    """Each sample's latents and their numbers; both broadcast to [..., sample, latent]."""

    values: Tensor
    indices: Tensor


def _winners(scores: Tensor, budget: Tensor) -> Tensor:
    """1 where a score is positive and beats the first score outside the budget, 0 elsewhere."""
    width = scores.shape[-1]
    # On a CPU, NumPy's vectorised sort of short rows is about ten times as fast as PyTorch's topk.
    ordered = torch.from_numpy(np.sort(scores.numpy())) if scores.is_cpu else scores.sort().values
    place = (width - 1 - budget).clamp_min(0).expand(*scores.shape[:-1], 1)
    bar = ordered.gather(-1, place).relu() * (budget < width)
    return torch.gt(scores, bar, out=ordered)


def encode(pre_activations: Tensor, budget: int | Tensor) -> Code:
    """Keep the `budget` largest pre-activations and clip them at 0.

    A tensor of budgets, shaped [..., 1, 1], gives each model of a batch its own. The code is then
    dense: every latent in order, with 0 for the losers. Latents that tie for the last place lose.
    """
    if isinstance(budget, int):
        values, indices = pre_activations.topk(budget, sorted=False)
        return Code(values.relu(), indices)
    latents = torch.arange(pre_activations.shape[-1], device=pre_activations.device)
    return Code(pre_activations * _winners(pre_activations.detach(), budget), latents)


def loss(
    x: Tensor, code: Code, decode: Callable[[Code], Tensor], prefixes: Sequence[int] = ()
) -> Tensor:
    """Each model's mean squared error, `|x - decode(code)|^2` averaged over samples.

    Matryoshka adds the same error for each nested prefix of the latents, from the one encoding.
    """
    nested = [Code(code.values * (code.indices < size), code.indices) for size in prefixes]
    errors = [(decode(part) - x).square().sum(-1).mean(-1) for part in [code, *nested]]
    return torch.stack(errors).sum(0)


def archetypal_atoms(mixing: Tensor, points: Tensor, relaxation: Tensor, bound: float) -> Tensor:
    """Convex combinations of `points` [..., point, d], each moved by at most `bound`.

    `mixing` [..., atom, point] holds logits and `relaxation` [..., atom, d] is free. A bound of 0
    gives the strict form.
    """
    shrink = (bound / relaxation.norm(dim=-1, keepdim=True).clamp_min(1e-12)).clamp_max(1.0)
    return mixing.softmax(-1) @ points + shrink * relaxation


def _sum_by_latent(rows: Tensor, scales: Tensor, indices: Tensor, width: int) -> Tensor:
    """For each latent, the scaled sum of the `rows` of the samples on which it fires."""
    latents, order = indices.flatten().sort(stable=True)
    starts = torch.searchsorted(latents, torch.arange(width, device=latents.device))
    samples, scales = order // indices.shape[-1], scales.flatten()[order]
    return embedding_bag(samples, rows, starts, mode="sum", per_sample_weights=scales)


class _Encode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, encoder: Tensor, budget: int) -> tuple[Tensor, Tensor]:
        values, indices = (
            top_products(x, encoder, budget) if x.is_cpu else encode(x @ encoder.T, budget)
        )
        ctx.save_for_backward(x, values, indices)
        ctx.mark_non_differentiable(indices)
        ctx.width = len(encoder)
        return values, indices

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor, None]:
        x, values, indices = ctx.saved_tensors
        return None, _sum_by_latent(x, gradients[0] * (values > 0), indices, ctx.width), None


def _weighted_sum(values: Tensor, indices: Tensor, atoms: Tensor) -> Tensor:
    return embedding_bag(indices, atoms, mode="sum", per_sample_weights=values)


class _CpuDecode(torch.autograd.Function):
    """`_weighted_sum`, with both gradients faster than PyTorch's on a CPU."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, indices: Tensor, atoms: Tensor) -> Tensor:
        ctx.save_for_backward(values, indices, atoms)
        return _weighted_sum(values.detach(), indices, atoms.detach())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, Tensor]:
        values, indices, atoms = ctx.saved_tensors
        gradient, to_values = gradients[0].contiguous(), torch.empty_like(values)
        chosen_products(gradient, atoms, indices, to_values)
        return to_values, None, _sum_by_latent(gradient, values, indices, len(atoms))


def sparse_encode(x: Tensor, encoder: Tensor, budget: int) -> Code:
    """The TopK code of `x @ encoder.T`; gradients reach `encoder` [latent, d] and not `x`.

    The product runs in 8-bit integers on processors that have them. That suits whitened input,
    whose coordinates are of one size.
    """
    return Code(*_Encode.apply(x, encoder, budget))


def sparse_decode(code: Code, atoms: Tensor) -> Tensor:
    """For each sample, the weighted sum of the `atoms` [latent, d] of the latents that fire."""
    decoded: Tensor = (_CpuDecode.apply if atoms.is_cpu else _weighted_sum)(*code, atoms)
    return decoded
