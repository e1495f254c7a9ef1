"""An SAE's two matrix products, with gradients that touch the active latents alone."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from hipace_utils.hardware import fast_linear, integer_limit, integer_product
from hipace_utils.saes import kernels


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


class Terms(NamedTuple):
    """Each sample adds its `rows` [sample, d], times `scales`, to the latents in `indices`."""

    rows: Tensor
    scales: Tensor
    indices: Tensor

    @staticmethod
    def joined(parts: "list[Terms]") -> "Terms":
        return parts[0] if len(parts) == 1 else Terms(*map(torch.cat, zip(*parts, strict=True)))

    def by_latent(self, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """The samples and scales in order of latent, and the `width + 1` edges between latents."""
        latents = self.indices.flatten()
        if kernels.suit(latents):
            order, edges = map(torch.from_numpy, kernels.order_by_latent(latents.numpy(), width))
        else:
            latents, order = latents.sort(stable=True)
            edges = torch.searchsorted(latents, torch.arange(width + 1, device=latents.device))
        return order // self.indices.shape[-1], self.scales.flatten().take(order), edges

    def summed(self, width: int) -> Tensor:
        samples, scales, edges = self.by_latent(width)
        return embedding_bag(samples, self.rows, edges[:-1], mode="sum", per_sample_weights=scales)


_EPSILON = 1e-12


class Adam:
    """Moves each of the weights in `rates` at its own rate.

    On a CPU, the `sparse` ones step straight from the terms of their gradient, which the backward
    pass leaves in `terms`. Writing the whole gradient to memory and reading it back is slower.
    """

    def __init__(
        self, rates: Mapping[Tensor, float], sparse: Iterable[Tensor], betas: tuple[float, float]
    ) -> None:
        self._rates, self._betas, self._steps = rates, betas, 0
        self.terms: dict[Tensor, list[Terms]] = {
            weights: [] for weights in sparse if kernels.suit(weights) and weights in rates
        }
        self._moments = {w: w.new_zeros(len(w), 2, w.shape[1]) for w in self.terms}
        groups = [{"params": [weights]} for weights in rates if weights not in self.terms]
        self._dense = torch.optim.Adam(groups, betas=betas, eps=_EPSILON, fused=True)

    def step(self, share: float) -> None:
        """One step at a `share` of the rates. It uses up the gradients."""
        for group in self._dense.param_groups:
            group["lr"] = share * self._rates[group["params"][0]]
        self._dense.step()
        self._dense.zero_grad()

        self._steps += 1
        of_mean, of_square = (1 - beta**self._steps for beta in self._betas)
        root = math.sqrt(of_square)
        for weights, parts in self.terms.items():
            terms = Terms.joined(parts)
            rate = share * self._rates[weights] * root / of_mean
            constants = torch.tensor([rate, *self._betas, _EPSILON * root])
            ordered = terms.by_latent(len(weights))
            kernels.adam_from_terms(
                weights, self._moments[weights], terms.rows, *ordered, constants
            )
            parts.clear()


_SCORES_AT_ONCE = 2**23

Collected = list[Terms] | None
"""A list that takes the terms of the weights' gradient, which are then not summed into `grad`."""


def _to_int8(x: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    whole, steps = torch.empty_like(x, dtype=torch.int8), torch.empty(len(x))
    kernels.round_rows(x, whole, steps, torch.tensor([limit], dtype=torch.float32))
    return whole, steps


def _cpu_code(x: Tensor, encoder: Tensor, budget: int) -> Code:
    """The TopK code of `x @ encoder.T`, some rows at a time so that the scores stay small."""
    code = Code(torch.zeros(len(x), budget), torch.zeros(len(x), budget, dtype=torch.int64))
    x_steps, steps = torch.ones(len(x)), torch.ones(len(encoder))
    if limit := integer_limit():
        (x, x_steps), (encoder, steps) = _to_int8(x, limit), _to_int8(encoder, 127)
    product = integer_product(encoder) if limit else partial(fast_linear, weight=encoder)
    rows = max(128, _SCORES_AT_ONCE // len(encoder))
    for part, values, indices in zip(*(t.split(rows) for t in (x, *code)), strict=True):
        kernels.keep_largest(product(part), steps, values, indices)
    return Code(code.values * x_steps[:, None], code.indices)


def _gradient(ctx: Any, terms: Terms) -> Tensor | None:
    if ctx.collected is None:
        return terms.summed(ctx.width)
    ctx.collected.append(terms)
    return None


class _Encode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, encoder: Tensor, budget: int, collected: Collected) -> Any:
        code = _cpu_code(x, encoder, budget) if kernels.suit(x) else encode(x @ encoder.T, budget)
        ctx.save_for_backward(x, *code)
        ctx.mark_non_differentiable(code.indices)
        ctx.width, ctx.collected = len(encoder), collected
        return tuple(code)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        x, values, indices = ctx.saved_tensors
        return None, _gradient(ctx, Terms(x, gradients[0] * (values > 0), indices)), None, None


def _weighted_sum(values: Tensor, indices: Tensor, atoms: Tensor) -> Tensor:
    return embedding_bag(indices, atoms, mode="sum", per_sample_weights=values)


class _CpuDecode(torch.autograd.Function):
    """`_weighted_sum`, with both gradients several times as fast as PyTorch's on a CPU."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, indices: Tensor, atoms: Tensor, collected: Collected
    ) -> Any:
        ctx.save_for_backward(values, indices, atoms)
        ctx.width, ctx.collected = len(atoms), collected
        return _weighted_sum(values.detach(), indices, atoms.detach())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        values, indices, atoms = ctx.saved_tensors
        gradient, to_values = gradients[0].contiguous(), torch.empty_like(values)
        kernels.chosen_products(gradient, atoms, indices, to_values)
        return to_values, None, _gradient(ctx, Terms(gradient, values, indices)), None


def sparse_encode(x: Tensor, encoder: Tensor, budget: int, collected: Collected = None) -> Code:
    """The TopK code of `x @ encoder.T`; gradients reach `encoder` [latent, d] and not `x`.

    The product runs in 8-bit integers on processors that have them. That suits whitened input,
    whose coordinates are of one size.
    """
    return Code(*_Encode.apply(x, encoder, budget, collected))


def sparse_decode(code: Code, atoms: Tensor, collected: Collected = None) -> Tensor:
    """Each sample's active `atoms` [latent, d], weighted and summed."""
    if not kernels.suit(atoms):
        return _weighted_sum(*code, atoms)
    decoded: Tensor = _CpuDecode.apply(*code, atoms, collected)
    return decoded
