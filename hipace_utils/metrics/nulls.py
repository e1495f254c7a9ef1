"""Sibling nulls: the statistic of groups dealt out from other families' children."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from hipace_utils.errors import HipaceError
from hipace_utils.families.family import Layout
from hipace_utils.metrics.gap import Gpu, score
from hipace_utils.settings import Estimator
from hipace_utils.stats import lower_tail_p, spearman

_CHILDREN_AT_ONCE = 2**22


class NoNullError(HipaceError):
    """The families leave too few other words to fill a null group."""


@dataclass(frozen=True, eq=False)
class SiblingNulls:
    """The real families' statistic, and that of each draw under the two nulls.

    `fixed` pairs a null group's gap with the real family's threshold; `recomputed`, with its own.
    """

    observed: float
    fixed: np.ndarray
    recomputed: np.ndarray

    @property
    def fixed_p(self) -> float:
        return lower_tail_p(self.observed, self.fixed)

    @property
    def recomputed_p(self) -> float:
        return lower_tail_p(self.observed, self.recomputed)


def _twins(children: np.ndarray) -> np.ndarray:
    order = np.argsort(children, kind="stable")
    first = np.flatnonzero(np.diff(children[order], prepend=-1))
    following = np.roll(order, -1)
    following[np.roll(first, -1) - 1] = order[first]
    return following[np.argsort(order)]


def shuffled(layout: Layout, draws: int, seed: int) -> Iterator[np.ndarray]:
    """Permutations of `layout.children` in which no group holds a child of its own family.

    No group holds a word twice, either. Raises `NoNullError` if the search finds none, as when one
    family has over half of all the children.
    """
    from hipace_utils.metrics.kernels import deal

    rng = np.random.default_rng(seed)
    owners, twin = layout.owners, _twins(layout.children)
    held = np.empty_like(owners)
    possible = 2 * layout.sizes.max() <= len(owners)
    for _ in range(draws):
        if not (possible and deal(owners, twin, held, rng)):
            raise NoNullError(
                "These families cannot be shuffled so that each gets only other families' words. "
                "Add families, or shrink the largest to at most half of all the children."
            )
        # A random order within each group, since the family latent splits a group by position.
        yield layout.children[np.argsort(held + rng.random(len(held)))]


def null_statistics(
    vectors: np.ndarray,
    atoms: np.ndarray,
    layout: Layout,
    estimator: Estimator,
    draws: Iterable[np.ndarray],
    device: Gpu = None,
) -> SiblingNulls:
    """Score the real families and each draw, a batch at a time, keeping two numbers a draw."""
    real = score(vectors, atoms, layout, estimator)
    at_once = int(np.clip(_CHILDREN_AT_ONCE // len(layout.children), 100, 500))
    fixed, recomputed, remaining = [], [], iter(draws)
    while batch := list(islice(remaining, at_once)):
        null = score(vectors, atoms, layout, estimator, np.array(batch, dtype=np.int32), device)
        fixed.append(spearman(real.lambda_c, null.gap, layout.sizes))
        recomputed.append(spearman(null.lambda_c, null.gap, layout.sizes))
    observed = float(spearman(real.lambda_c, real.gap, layout.sizes))
    return SiblingNulls(observed, np.concatenate(fixed), np.concatenate(recomputed))
