"""A family's latent, and how well it finds siblings that it was not chosen on.

Of the latents that fire on some children, the family latent has the largest minimum plus mean
activation on them, less twice its mean on other families' words. The loops cost only the
activations that are not zero.
"""

from functools import cache

import numpy as np
from scipy import sparse

from hipace_utils import lock
from hipace_utils.cache import compiled
from hipace_utils.families.family import Layout

NO_LATENT = -1
_LOCKED = lock.section("family_test")
_Sparse = tuple[np.ndarray, np.ndarray, np.ndarray]
_compiled = cache(compiled)


def word_means(codes: sparse.csr_array, words: int) -> sparse.csr_array:
    """[word, latent], from codes whose row `t * words + w` is word `w` in template `t`."""
    templates = codes.shape[0] // words
    total = sparse.hstack([sparse.eye_array(words, dtype=np.float32)] * templates, format="csr")
    return sparse.csr_array(total @ codes / templates)


def _choose(
    by_word: _Sparse, totals: np.ndarray, splits: np.ndarray, halves: np.ndarray, weight: float
) -> np.ndarray:
    """[split, family]: the latent for each family's seen half, or `NO_LATENT`.

    A family's `halves` are where its seen children start in a split, and its unseen start and end.
    """
    first, latents, values = by_word
    chosen = np.full((len(splits), len(halves)), NO_LATENT)
    outside, (count, total, least) = totals.copy(), np.zeros((3, len(totals)))
    for family, (start, middle, end) in enumerate(halves):
        cost, seen = weight / max(1, len(first) - 1 - (end - start)), middle - start
        own = [at for word in splits[0, start:end] for at in range(first[word], first[word + 1])]
        for at in own:
            outside[latents[at]] -= values[at]
        for split, words in enumerate(splits[:, start:middle]):
            for word in words:
                for at in range(first[word], first[word + 1]):
                    j = latents[at]
                    least[j] = min(least[j], values[at]) if count[j] else values[at]
                    count[j] += 1
                    total[j] += values[at]
            top = -1e300
            for word in words:
                for j in latents[first[word] : first[word + 1]]:
                    merit = least[j] * (count[j] == seen) + total[j] / seen - cost * outside[j]
                    if count[j] and merit > top:
                        chosen[split, family], top = j, merit
                    count[j] = total[j] = 0
        for at in own:
            outside[latents[at]] = totals[latents[at]]
    return chosen


def _leads(
    by_latent: _Sparse, chosen: np.ndarray, splits: np.ndarray, halves: np.ndarray, words: int
) -> np.ndarray:
    """[split, family]: over all pairs of an unseen child and another word, wins less losses."""
    first, firing, values = by_latent
    leads, level = np.zeros(chosen.shape), np.zeros(words)
    for (split, family), j in np.ndenumerate(chosen):
        start, middle, end = halves[family]
        column = range(first[j], first[j + 1]) if j != NO_LATENT else range(0)
        for at in column:
            level[firing[at]] = values[at]
        for child in splits[split, middle:end]:
            lead = np.sign(level[child]) * (words - len(column))
            for at in column:
                lead += np.sign(level[child] - values[at])
            for sibling in splits[split, start:end]:
                lead -= np.sign(level[child] - level[sibling])
            leads[split, family] += lead
        for at in column:
            level[firing[at]] = 0
    return leads


class FamilyLatents:
    """The family latents of one dictionary, from its activations [word, latent].

    The other words of a family are the children of the layout's other families, less its own.
    `orders` [split, child] reorders each family's children; the first half, rounded up, is seen.
    """

    def __init__(self, activations: sparse.csr_array, layout: Layout, seed: int = 0) -> None:
        self._layout, self._words = layout, np.unique(layout.children)
        codes = sparse.csr_array(activations[self._words], dtype=float).sorted_indices()
        codes.eliminate_zeros()
        self._by_word, self._by_latent = (
            (m.indptr.astype(int), m.indices.astype(int), m.data) for m in (codes, codes.tocsc())
        )
        self._totals = codes.sum(0)
        keys = np.random.default_rng(seed).random((_LOCKED["splits"], len(layout.children)))
        self.orders = np.argsort(layout.owners + keys)

    def _chosen(self, splits: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, ...]:
        starts, weight = self._layout.starts, float(_LOCKED["others_penalty"])
        halves = np.column_stack([starts, starts + seen, starts + self._layout.sizes])
        chosen = _compiled(_choose)(self._by_word, self._totals, splits, halves, weight)
        return chosen, splits, halves

    def latents(self) -> np.ndarray:
        """Each family's latent, chosen on all its children; `NO_LATENT` if none fires on them."""
        rows = np.searchsorted(self._words, self._layout.children)
        return self._chosen(rows[None], self._layout.sizes)[0][0]

    def auc(self, draw: np.ndarray | None = None) -> np.ndarray:
        """Each family's AUC on its unseen half, averaged over splits; or each null group's.

        It is NaN for a family that is too small to split, or that leaves no other words.
        """
        sizes, words = self._layout.sizes, len(self._words)
        rows = np.searchsorted(self._words, self._layout.children if draw is None else draw)
        chosen = self._chosen(rows[self.orders], (sizes + 1) // 2)
        leads = _compiled(_leads)(self._by_latent, *chosen, words)
        pairs = sizes // 2 * (words - sizes)
        scored = (sizes >= _LOCKED["smallest_family"]) & (pairs > 0)
        return np.where(scored, (1 + leads.mean(0) / pairs.clip(1)) / 2, np.nan)
