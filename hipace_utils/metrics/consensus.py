"""How far a family's children use the same latents: top-1 consensus, and the shared share."""

import numpy as np
from scipy import sparse

from hipace_utils.families.family import Layout

SILENT = -1
SPECIFIC = 5
SHARED = 2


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
