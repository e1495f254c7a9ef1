"""The passes of a training step that PyTorch makes slowly on a CPU: 8-bit products and loops.

Positive floats are ordered as their bits are. The loops compare the bits as integers, since those
comparisons compile to vector instructions.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from hipace_utils.cache import compiled
from hipace_utils.hardware import cpu_has, fast_linear

_GROUP = 16
_SCORES_AT_ONCE = 2**23


def _on_tensors(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a loop over arrays into one over tensors, which uses as many threads as PyTorch."""
    kernel: Any = compiled(function, parallel=True)

    def run(*arguments: Tensor | int) -> None:
        threads, before = torch.get_num_threads(), numba.get_num_threads()
        if torch.get_num_threads() != threads:  # Numba's start-up overwrites OpenMP's setting
            torch.set_num_threads(threads)
        numba.set_num_threads(min(threads, before))
        kernel(*(a.detach().numpy() if isinstance(a, Tensor) else a for a in arguments))
        numba.set_num_threads(before)

    return run


@_on_tensors
def _round_rows(x: np.ndarray, limit: int, whole: np.ndarray, steps: np.ndarray) -> None:
    for row in numba.prange(len(x)):
        source, target = x[row], whole[row]
        bits, largest = source.view(np.int32), np.int32(0)
        for axis in range(len(bits)):
            largest = max(largest, np.int32(bits[axis] & 0x7FFFFFFF))
        scale = np.float32(limit) / (np.int32(largest).view(np.float32) + np.float32(1e-30))
        steps[row] = 1 / scale
        for axis in range(len(source)):
            target[axis] = np.int32(np.rint(source[axis] * scale))


def _to_int8(x: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Each row as whole numbers within `limit`, and the step that they count."""
    whole, steps = torch.empty_like(x, dtype=torch.int8), x.new_empty(len(x))
    _round_rows(x, limit, whole, steps)
    return whole, steps


def integer_limit() -> int:
    """The largest size of an input to `integer_product`, or 0 if float32 is faster here.

    AVX2 without VNNI adds pairs of products in 16 bits, which leaves 7 bits for the input.
    """
    return 127 if cpu_has("avx512_vnni") else 63 * cpu_has("avx2")


def integer_product(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """`x @ weight.T` for int8 tensors, as a function of `x`."""
    if cpu_has("avx512_vnni"):
        return lambda x: torch._int_mm(x, weight.T)
    packed, zero = torch.ops.onednn.qlinear_prepack(weight, None), 64
    unscaled = torch.ones(len(weight)), torch.zeros(len(weight), dtype=torch.int64)
    as_floats: tuple[Any, ...] = 1.0, 0, torch.float32, "none", [], ""
    return lambda x: torch.ops.onednn.qlinear_pointwise(
        (x + zero).view(torch.uint8), 1.0, zero, packed, *unscaled, None, *as_floats
    )


@compiled
def _bar(values: np.ndarray, count: int) -> int:
    """A positive bar that the `count` largest `values` reach, and others only by a tie."""
    low, high = np.int32(1), np.int32(0x7F800000)
    while high - low > 1:
        middle, reached = np.int32(low + (high - low) // 2), np.int32(0)
        for place in range(len(values)):
            reached = np.int32(reached + (values[place] >= middle))
        if reached == count:
            return int(middle)
        low, high = (middle, high) if reached > count else (low, middle)
    return int(low)


@compiled
def _candidates(bits: np.ndarray, count: int) -> np.ndarray:
    """The places of a few entries that include the `count` largest.

    `bits` is dealt out in turn to groups. No winner is below the `count`-th largest of their
    maxima, so most groups are never searched.
    """
    groups = -(-len(bits) // _GROUP)
    maxima, found = np.zeros(groups, np.int32), np.empty(len(bits), np.int32)
    for start in range(0, len(bits), groups):
        part = bits[start : start + groups]
        for group in range(len(part)):
            maxima[group] = max(maxima[group], part[group])
    bar, size = _bar(maxima, count), 0
    for group in range(groups):
        if maxima[group] >= bar:
            for place in range(group, len(bits), groups):
                found[size] = place
                size += bits[place] >= bar
    return found[:size]


@_on_tensors
def keep_largest(
    scores: np.ndarray, steps: np.ndarray, values: np.ndarray, indices: np.ndarray
) -> None:
    """Write the largest positive of `scores * steps` into rows of zeros, `values` and `indices`."""
    budget = values.shape[1]
    for row in numba.prange(len(scores)):
        whole, scaled = scores[row], np.empty(len(steps), np.float32)
        for latent in range(len(steps)):
            scaled[latent] = np.float32(whole[latent]) * steps[latent]
        bits = scaled.view(np.int32)
        found = _candidates(bits, budget)
        bar, kept = _bar(bits[found], budget), 0
        for tied in (False, True):
            for latent in found:
                if kept < budget and (bits[latent] == bar if tied else bits[latent] > bar):
                    values[row, kept], indices[row, kept] = scaled[latent], latent
                    kept += 1


def top_products(x: Tensor, encoder: Tensor, budget: int) -> tuple[Tensor, Tensor]:
    """The `budget` largest of each row of `x @ encoder.T`, clipped at 0, and their latents."""
    values, indices = x.new_zeros(len(x), budget), x.new_zeros(len(x), budget, dtype=torch.int64)
    x_steps, steps = x.new_ones(len(x)), x.new_ones(len(encoder))
    if limit := integer_limit():
        (x, x_steps), (encoder, steps) = _to_int8(x, limit), _to_int8(encoder, 127)
    product = integer_product(encoder) if limit else partial(fast_linear, weight=encoder)
    rows = max(128, _SCORES_AT_ONCE // len(encoder))
    for part, *code in zip(*(t.split(rows) for t in (x, values, indices)), strict=True):
        keep_largest(product(part), steps, *code)
    return values * x_steps[:, None], indices


@_on_tensors
def chosen_products(x: np.ndarray, atoms: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    """`out[row, place]` is the inner product of `x[row]` and `atoms[indices[row, place]]`."""
    for row in numba.prange(len(x)):
        source = x[row]
        for place in range(indices.shape[1]):
            atom, total = atoms[indices[row, place]], np.float32(0)
            for axis in range(len(source)):
                total += source[axis] * atom[axis]
            out[row, place] = total
