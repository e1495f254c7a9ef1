"""The decoder gap and its threshold, for real families and null groups alike.

For children `h_i` and a unit parent direction `v`: `p_i = h_i . v`, `r_i = h_i - p_i v`,
`alpha^2 = mean |r_i|^2 / mean p_i^2` and `lambda_c = alpha^2 K/(K-1)`. Over unit atoms `d_j`,
`gap = max_j cos(d_j, v) - mean_i max_j cos(d_j, r_i)`.

Every `v` and `r_i` is a linear mix of word vectors, so each word is projected on the atoms once
and a group costs only a mix of those rows.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from hipace_utils.families.family import Layout
from hipace_utils.settings import Estimator
from hipace_utils.stats import Estimate, bootstrap, spearman
from hipace_utils.theory import critical_penalty

if TYPE_CHECKING:
    import torch

Gpu: TypeAlias = "torch.device | None"
"""Where to search the atoms with PyTorch. None uses the compiled loops, which suit a CPU."""

_PROJECTIONS_AT_ONCE = 2**18
_DRAWS_WORTH_THREADS = 100
_TINY = 1e-30


class Scores(NamedTuple):
    """One value a family, with a leading axis of draws if draws were scored."""

    alpha: np.ndarray
    lambda_c: np.ndarray
    parent_cos: np.ndarray
    child_cos: np.ndarray
    gap: np.ndarray


@dataclass(frozen=True)
class _Groups:
    """Groups of one size. A group's `rows` are its children and then its parent word."""

    families: np.ndarray
    rows: np.ndarray
    weights: np.ndarray
    along: np.ndarray
    squared_residuals: np.ndarray


def _first_component(vectors: np.ndarray, children: np.ndarray) -> np.ndarray:
    """How PC1 mixes each group's children, up to sign and scale."""
    from hipace_utils.metrics.kernels import gram_matrices

    size = children.shape[1]
    if size > vectors.shape[1]:  # the covariance is then smaller than the Gram matrix
        centred = (h - h.mean(0) for h in (vectors[group].astype(float) for group in children))
        return np.array([h @ np.linalg.eigh(h.T @ h).eigenvectors[:, -1] for h in centred])
    parts = []
    for part in np.array_split(children, 1 + children.size * size // _PROJECTIONS_AT_ONCE):
        gram = gram_matrices(vectors, np.ascontiguousarray(part))
        gram -= gram.mean(1, keepdims=True)
        gram -= gram.mean(2, keepdims=True)
        parts.append(np.linalg.eigh(gram).eigenvectors[..., -1].copy())
    first = np.concatenate(parts)
    return first - first.mean(1, keepdims=True)


def _groups(
    vectors: np.ndarray, layout: Layout, draws: np.ndarray, estimator: Estimator
) -> Iterator[_Groups]:
    from hipace_utils.metrics.kernels import unit_mixes

    squared_lengths = np.einsum("wd,wd->w", vectors, vectors, dtype=float)
    for size in np.unique(layout.sizes):
        families = np.flatnonzero(layout.sizes == size)
        children = draws[:, layout.starts[families, None] + np.arange(size)].reshape(-1, size)
        rows = np.column_stack([children, np.tile(layout.parents[families], len(draws))])
        rows = np.ascontiguousarray(rows, dtype=np.int32)
        weights = np.zeros(rows.shape)
        if estimator == "word":
            weights[:, -1] = 1
        else:
            weights[:, :-1] = 1 if estimator == "mean" else _first_component(vectors, rows[:, :-1])
        along = unit_mixes(vectors, rows, weights)
        if estimator == "pc1":
            sign = np.where(along.sum(1, keepdims=True) < 0, -1, 1)
            weights, along = sign * weights, sign * along
        squared = (squared_lengths[children] - along**2).clip(_TINY)
        yield _Groups(families, rows, *(x.astype(np.float32) for x in (weights, along, squared)))


def _in_use(
    vectors: np.ndarray, layout: Layout, draws: np.ndarray | None
) -> tuple[np.ndarray, Layout, np.ndarray]:
    """The same problem, renumbered over only the words that it mentions."""
    chosen = layout.children[None] if draws is None else draws
    used = np.zeros(len(vectors), dtype=bool)
    used[chosen] = used[layout.parents] = True
    number = np.cumsum(used, dtype=np.int32) - 1
    renumbered = Layout(number[layout.children], layout.sizes, number[layout.parents])
    return np.ascontiguousarray(vectors[used], dtype=np.float32), renumbered, number[chosen]


def parent_directions(vectors: np.ndarray, layout: Layout, estimator: Estimator) -> np.ndarray:
    """Each family's unit parent direction, [family, d]."""
    vectors, layout, draws = _in_use(vectors, layout, None)
    directions = np.empty((len(layout.sizes), vectors.shape[1]), dtype=np.float32)
    for group in _groups(vectors, layout, draws, estimator):
        directions[group.families] = np.vecmat(group.weights, vectors[group.rows])
    return directions


def winning_atoms(directions: np.ndarray, atoms: np.ndarray) -> np.ndarray:
    """The index of the atom closest to each direction."""
    parts = np.array_split(directions, 1 + len(directions) // 256)
    return np.concatenate([(part @ atoms.T).argmax(1) for part in parts])


def _largest_products(
    vectors: np.ndarray, atoms: np.ndarray, groups: list[_Groups], device: Gpu, threaded: bool
) -> list[np.ndarray]:
    mixes = [(group.rows, group.weights, group.along) for group in groups]
    if device is not None:
        from hipace_utils.metrics.gap_on_device import largest_products

        return largest_products(vectors, atoms, mixes, device)
    from hipace_utils.metrics.kernels import raise_maxima

    maxima = [np.full(g.rows.shape, np.finfo(np.float32).min, dtype=np.float32) for g in groups]
    block = 256 * max(1, _PROJECTIONS_AT_ONCE // (256 * len(vectors)))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        each = pool.map if threaded else map
        for start in range(0, len(atoms), block):
            projections = vectors @ atoms[start : start + block].astype(np.float32, copy=False).T
            list(each(partial(raise_maxima, projections), *zip(*mixes, strict=True), maxima))
    return maxima


def score(
    vectors: np.ndarray,
    atoms: np.ndarray,
    layout: Layout,
    estimator: Estimator,
    draws: np.ndarray | None = None,
    device: Gpu = None,
) -> Scores:
    """Score each family against unit `atoms`.

    With `draws` [draw, child], score each of those rows in place of `layout.children`.
    """
    vectors, layout, chosen = _in_use(vectors, layout, draws)
    groups = list(_groups(vectors, layout, chosen, estimator))
    maxima = _largest_products(vectors, atoms, groups, device, len(chosen) >= _DRAWS_WORTH_THREADS)

    alpha, parent_cos, child_cos = np.empty((3, len(chosen), len(layout.sizes)))
    for group, best in zip(groups, maxima, strict=True):
        squared, along = group.squared_residuals.astype(float), group.along.astype(float)
        for column, values in (
            (alpha, np.sqrt(squared.mean(1) / np.square(along).mean(1).clip(_TINY))),
            (parent_cos, best[:, -1]),
            (child_cos, (best[:, :-1] / np.sqrt(squared)).clip(-1, 1).mean(1)),
        ):
            column[:, group.families] = values.reshape(len(chosen), -1)
    threshold = critical_penalty(layout.sizes, alpha)
    fields = (alpha, np.asarray(threshold), parent_cos, child_cos, parent_cos - child_cos)
    return Scores(*(field[0] if draws is None else field for field in fields))


FEWEST_FAMILIES = 10


def gap_statistic(table: pd.DataFrame, seed: int = 0, column: str = "gap") -> Estimate:
    """The theory predicts a negative value. `column` puts another score in the gap's place."""
    return bootstrap(spearman, table["lambda_c"], table[column], table["size"], seed=seed)


def statistic_difference(ours: pd.DataFrame, control: pd.DataFrame, seed: int = 0) -> Estimate:
    """One dictionary's statistic minus another's on the same families, resampled in pairs."""

    def difference(
        threshold: np.ndarray, gap: np.ndarray, control_gap: np.ndarray, size: np.ndarray
    ) -> np.ndarray:
        first, second = spearman(threshold, np.stack([gap, control_gap]), size)
        return first - second

    columns = ours["lambda_c"], ours["gap"], control["gap"], ours["size"]
    return bootstrap(difference, *columns, seed=seed)
