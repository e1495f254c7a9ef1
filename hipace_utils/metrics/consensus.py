"""The paper's preregistered endpoint, top-1 consensus, and its hedging decomposition."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from hipace_utils.families.family import Layout
from hipace_utils.stats import lower_tail_p, spearman, unit

SILENT = -1


def strongest_latents(codes: sparse.csr_array, words: int) -> np.ndarray:
    """[template, word]: each prompt's strongest latent, or `SILENT` if none is active."""
    active = codes.max(axis=1).toarray().ravel() > 0
    return np.where(active, np.asarray(codes.argmax(axis=1)).ravel(), SILENT).reshape(-1, words)


def consensus(strongest: np.ndarray, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Each family's modal strongest latent, and the share of its prompts on which that wins."""
    modal, shares = [], []
    for members in layout.members:
        winners = strongest[:, members].ravel()
        counts = np.bincount(winners[winners != SILENT], minlength=1)
        modal.append(counts.argmax())
        shares.append(counts.max() / len(winners))
    return np.array(modal), np.array(shares)


def random_groups(layout: Layout, count: int, seed: int) -> Iterator[Layout]:
    """The same words dealt at random into groups of the same sizes, `count` times."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        yield Layout(rng.permutation(layout.children), layout.sizes, layout.parents)


def residual_share(vectors: np.ndarray, layout: Layout, atoms: np.ndarray) -> np.ndarray:
    """The share of each family's unit atom that lies in the span of its children's residuals.

    Residuals about the mean direction sum to zero, so all but one of them span that space.
    """
    shares = []
    for members, atom in zip(layout.members, atoms, strict=True):
        children = vectors[members].astype(float)
        parent = unit(children.mean(0))
        basis = np.linalg.qr((children - np.outer(children @ parent, parent))[1:].T).Q
        shares.append(np.square(atom @ basis).sum())
    return np.array(shares)


def permutation_p(x: np.ndarray, y: np.ndarray, permutations: int, seed: int) -> float:
    """One-sided p for a negative rank correlation."""
    shuffled = np.random.default_rng(seed).permuted(np.tile(y, (permutations, 1)), axis=1)
    return lower_tail_p(float(spearman(x, y)), spearman(x, shuffled))


def chance_consensus(
    sizes: np.ndarray, templates: int, loyalty: float, rng: np.random.Generator
) -> np.ndarray:
    """Consensus in a world without families: each word has a latent of its own.

    That latent wins a prompt with probability `loyalty`; otherwise one that never wins again does.
    """
    return np.array(
        [max(1, np.max(rng.binomial(templates, loyalty, k))) / (k * templates) for k in sizes]
    )


SPECIFIC = 5
SHARED = 2


def shared_shares(word_codes: sparse.csr_array, layout: Layout) -> np.ndarray:
    """For each family, the part of its specific latents' activation that shared latents carry.

    `word_codes` is [word, latent]. A latent is specific if its mean over the children is `SPECIFIC`
    times its mean over other families' children, and shared if its sum over the children is
    `SHARED` times its largest value. A family with no specific latent has share 0.
    """
    everyone = np.unique(layout.children)
    totals = word_codes[everyone].sum(axis=0)
    shares = []
    for members in layout.members:
        codes = word_codes[members]
        latents, column = np.unique(codes.indices, return_inverse=True)
        mass, largest = np.bincount(column, codes.data), np.zeros(len(latents))
        np.maximum.at(largest, column, codes.data)
        elsewhere = (totals[latents] - mass) / max(1, len(everyone) - len(members))
        specific = mass / len(members) >= SPECIFIC * elsewhere
        shared = specific & (mass >= SHARED * largest)
        shares.append(mass[shared].sum() / mass[specific].sum() if specific.any() else 0.0)
    return np.array(shares)
