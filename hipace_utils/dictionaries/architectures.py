"""The encoding and loss of TopK, Matryoshka and Archetypal SAEs, for toy and real ones alike.

Leading axes are free, so many toy models train as one batch. A trainer supplies only the matrix
products: dense ones for toys, sparse ones for real dictionaries.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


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
