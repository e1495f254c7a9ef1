"""The passes of a training step that PyTorch makes slowly on a CPU, as compiled loops.

Positive floats are ordered as their bits are. The loops compare the bits as integers, since those
comparisons compile to vector instructions.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba import prange
from torch import Tensor

from hipace_utils.cache import compiled

_GROUP = 16
_ROWS_A_TASK = 16
_TINY = np.float32(1e-30)


def suit(x: Tensor) -> bool:
    """Whether these loops can run on `x`. Elsewhere, PyTorch's own operations are quick."""
    return x.is_cpu


def _on_tensors(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a loop over arrays into one over tensors, which uses as many threads as PyTorch."""
    kernel: Any = compiled(function, parallel=True)

    def run(*tensors: Tensor) -> None:
        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        if torch.get_num_threads() != threads:  # Numba's start-up overwrites OpenMP's setting
            torch.set_num_threads(threads)
        kernel(*(tensor.detach().numpy() for tensor in tensors))

    return run


@compiled
def _largest_size(values: np.ndarray) -> np.float32:
    bits, largest = values.view(np.int32), np.int32(0)
    for place in range(len(bits)):
        largest = max(largest, np.int32(bits[place] & 0x7FFFFFFF))
    return np.int32(largest).view(np.float32)


@_on_tensors
def round_rows(x: np.ndarray, whole: np.ndarray, steps: np.ndarray, limit: np.ndarray) -> None:
    """Write each row of `x` as its entry of `steps` times a row of `whole`, within `limit[0]`."""
    for row in prange(len(x)):
        source, target = x[row], whole[row]
        scale = limit[0] / (_largest_size(source) + _TINY)
        steps[row] = 1 / scale
        for axis in range(len(source)):
            target[axis] = np.int32(np.rint(source[axis] * scale))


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
def _candidates(bits: np.ndarray, count: int, maxima: np.ndarray, found: np.ndarray) -> int:
    """List in `found` a few entries that include the `count` largest, and return their number.

    `bits` is dealt out in turn to groups. No winner is below the `count`-th largest of their
    `maxima`, so most groups are never searched.
    """
    groups = len(maxima)
    for group in range(groups):
        maxima[group] = 0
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
    return size


@compiled
def _pick(
    scores: np.ndarray,
    maxima: np.ndarray,
    found: np.ndarray,
    sizes: np.ndarray,
    values: np.ndarray,
    indices: np.ndarray,
) -> None:
    """One row of `keep_largest`. `maxima`, `found` and `sizes` are room to work in."""
    bits, budget = scores.view(np.int32), len(values)
    count = _candidates(bits, budget, maxima, found)
    for place in range(count):
        sizes[place] = bits[found[place]]
    bar, kept = _bar(sizes[:count], budget), 0
    for tied in (False, True):
        for place in range(count):
            if kept < budget and (sizes[place] == bar if tied else sizes[place] > bar):
                values[kept], indices[kept] = scores[found[place]], found[place]
                kept += 1


@_on_tensors
def keep_largest(
    scores: np.ndarray, steps: np.ndarray, values: np.ndarray, indices: np.ndarray
) -> None:
    """Write the largest positive of `scores * steps` into rows of zeros, `values` and `indices`."""
    rows, width = scores.shape
    for task in prange(-(-rows // _ROWS_A_TASK)):
        scaled, maxima = np.empty(width, np.float32), np.empty(-(-width // _GROUP), np.int32)
        found, sizes = np.empty(width, np.int32), np.empty(width, np.int32)
        for row in range(task * _ROWS_A_TASK, min(rows, (task + 1) * _ROWS_A_TASK)):
            whole = scores[row]
            for latent in range(width):
                scaled[latent] = np.float32(whole[latent]) * steps[latent]
            _pick(scaled, maxima, found, sizes, values[row], indices[row])


@_on_tensors
def chosen_products(x: np.ndarray, atoms: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    """`out[row, place]` is the inner product of `x[row]` and `atoms[indices[row, place]]`."""
    for row in prange(len(x)):
        source = x[row]
        for place in range(indices.shape[1]):
            atom, total = atoms[indices[row, place]], np.float32(0)
            for axis in range(len(source)):
                total += source[axis] * atom[axis]
            out[row, place] = total


@compiled
def order_by_latent(latents: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """A stable counting sort: the order, and the `width + 1` edges between its latents."""
    edges = np.zeros(width + 2, np.int64)
    for latent in latents:
        edges[latent + 2] += 1
    for latent in range(width):
        edges[latent + 2] += edges[latent + 1]
    order = np.empty(len(latents), np.int64)
    for place, latent in enumerate(latents):
        order[edges[latent + 1]] = place
        edges[latent + 1] += 1
    return order, edges[:-1]


@compiled
def _sum_terms(rows: np.ndarray, samples: np.ndarray, scales: np.ndarray, out: np.ndarray) -> None:
    """`scales @ rows[samples]`, two terms at a time so that their waits for memory overlap."""
    for axis in range(len(out)):
        out[axis] = 0
    for first in range(0, len(samples), 2):
        second = min(first + 1, len(samples) - 1)
        a, u = rows[samples[first]], scales[first]
        b, v = rows[samples[second]], scales[second] * (second > first)
        for axis in range(len(out)):
            out[axis] += u * a[axis] + v * b[axis]


@_on_tensors
def adam_from_terms(
    weights: np.ndarray,
    moments: np.ndarray,
    rows: np.ndarray,
    samples: np.ndarray,
    scales: np.ndarray,
    edges: np.ndarray,
    constants: np.ndarray,
) -> None:
    """One Adam step on each row of `weights`, whose gradient is summed just before it is used.

    Latent `i`'s gradient is `scales * rows[samples]`, summed from `edges[i]` to `edges[i + 1]`.
    """
    width, size = weights.shape
    for task in prange(-(-width // _ROWS_A_TASK)):
        rate, keep_mean, keep_square, epsilon = constants[:4]
        one = np.float32(1)
        gradient = np.empty(size, np.float32)
        for latent in range(task * _ROWS_A_TASK, min(width, (task + 1) * _ROWS_A_TASK)):
            start, end = edges[latent], edges[latent + 1]
            _sum_terms(rows, samples[start:end], scales[start:end], gradient)
            weight, mean, square = weights[latent], moments[latent, 0], moments[latent, 1]
            for axis in range(size):
                slope = gradient[axis]
                new_mean = keep_mean * mean[axis] + (one - keep_mean) * slope
                new_square = keep_square * square[axis] + (one - keep_square) * slope * slope
                # A silent latent's moments would decay into subnormal numbers, which are slow.
                mean[axis] = new_mean if abs(new_mean) > _TINY else 0
                square[axis] = new_square if new_square > _TINY else 0
                weight[axis] -= rate * new_mean / (np.sqrt(new_square) + epsilon)
