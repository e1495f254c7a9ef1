"""A family's latent, and how well it finds siblings that it was not chosen on.

Of the latents that fire on some children, the family latent has the largest minimum plus mean
activation on them, less twice its mean on other families' words. A word's activation is its mean
over the templates.
"""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.stats import rankdata

from hipace_utils import lock
from hipace_utils.families.family import Layout

NO_LATENT = -1
SPLITS: int = lock.section("family_test")["splits"]
SMALLEST_FAMILY: int = lock.section("family_test")["smallest_family"]
OTHERS_PENALTY = float(lock.section("family_test")["others_penalty"])


def word_means(codes: sparse.csr_array, words: int) -> sparse.csr_array:
    """[word, latent], from codes whose row `t * words + w` is word `w` in template `t`."""
    templates = codes.shape[0] // words
    average = sparse.hstack([sparse.eye_array(words, dtype=np.float32)] * templates, format="csr")
    return sparse.csr_array(average @ codes / templates)


def _within(owners: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The rank, from 1 and with ties averaged, of each value among those of the same owner.

    The values are whole or half numbers from 0 up, such as ranks among all owners.
    """
    keys = owners * (values.max(initial=0) + 1) + values
    order = np.argsort(keys)
    edges = np.flatnonzero(np.diff(keys[order], prepend=-1, append=np.inf))
    ranks = np.empty(len(keys))
    ranks[order] = np.repeat((edges[:-1] + edges[1:] + 1) / 2, np.diff(edges))
    counts = np.bincount(owners)
    return ranks - (np.cumsum(counts) - counts)[owners]


class FamilyLatents:
    """The family latents of one dictionary, from its word activations [word, latent].

    The other words of a family are the children of the layout's other families, less its own.
    """

    def __init__(self, activations: sparse.csr_array, layout: Layout, seed: int = 0) -> None:
        self._words, children = np.unique(layout.children, return_inverse=True)
        self._layout = Layout(children, layout.sizes, layout.parents)
        self._codes = sparse.csr_array(activations[self._words], dtype=np.float64)
        self._codes.eliminate_zeros()
        self._codes.sort_indices()
        self._totals = np.asarray(self._codes.sum(0))
        keys = layout.owners + np.random.default_rng(seed).random((SPLITS, len(children)))
        self._orders = np.argsort(keys)

    def _choose(self, children: np.ndarray, seen: np.ndarray) -> np.ndarray:
        from hipace_utils.metrics.kernels import choose_latents

        codes = self._codes
        rows = codes.indptr.astype(np.int64), codes.indices.astype(np.int32, copy=False), codes.data
        children = np.ascontiguousarray(children)
        return choose_latents(
            rows, self._totals, OTHERS_PENALTY, children, self._layout.sizes, seen
        )

    def latents(self) -> np.ndarray:
        """Each family's latent, chosen on all its children; `NO_LATENT` if none fires on them."""
        return self._choose(self._layout.children[None], self._layout.sizes)[0]

    @cached_property
    def _ranks(self) -> tuple[sparse.csr_array, np.ndarray]:
        """Each latent's ranks of the words: that of its silent words, and the others' excess."""
        codes = self._codes
        silent = codes.shape[0] - np.bincount(codes.indices, minlength=codes.shape[1])
        excess = _within(codes.indices, rankdata(codes.data)) + ((silent - 1) / 2)[codes.indices]
        return sparse.csr_array((excess, codes.indices, codes.indptr), codes.shape), (
            silent + 1
        ) / 2

    def auc(self, children: np.ndarray | None = None) -> np.ndarray:
        """Each family's AUC on the half that its latent was not chosen on, averaged over splits.

        It is NaN for fewer than `SMALLEST_FAMILY` children, or if there are no other words.
        `children` regroups the layout's words, as a null draw does.
        """
        layout, sizes = self._layout, self._layout.sizes
        own = layout.children if children is None else np.searchsorted(self._words, children)
        ordered, seen = own[self._orders], (sizes + 1) // 2
        chosen = self._choose(ordered, seen)
        unseen = np.arange(len(own)) - layout.starts[layout.owners] >= seen[layout.owners]
        excess, silent = self._ranks
        latent = chosen[:, layout.owners].ravel()
        rank = excess[ordered.ravel(), latent] + silent[latent]
        rank[latent == NO_LATENT] = (len(self._words) + 1) / 2
        group = (np.arange(SPLITS)[:, None] * len(sizes) + layout.owners).ravel()
        # A rank among all words, less the rank among siblings, counts the other words beaten.
        beaten = (rank - _within(group, rank)).reshape(SPLITS, -1).mean(0)
        pairs = (sizes - seen) * (len(self._words) - sizes)
        auc = np.bincount(layout.owners, beaten * unseen) / np.maximum(pairs, 1)
        return np.where((sizes >= SMALLEST_FAMILY) & (pairs > 0), auc, np.nan)

    def shuffled_auc(self, draws: Iterable[np.ndarray]) -> np.ndarray:
        """The mean AUC over families, for each regrouping of the words."""
        return np.array([np.nanmean(self.auc(children)) for children in draws])
