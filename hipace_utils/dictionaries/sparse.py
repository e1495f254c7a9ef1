"""An SAE's two matrix products, with gradients that touch the active latents alone."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from hipace_utils.dictionaries import kernels
from hipace_utils.dictionaries.architectures import Code, encode
from hipace_utils.dictionaries.gradients import Terms
from hipace_utils.hardware import fast_linear, integer_limit, integer_product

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
