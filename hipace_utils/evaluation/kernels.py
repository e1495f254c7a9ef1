"""The inner loops of the gap, compiled so that thousands of null draws stay in cache."""

import numpy as np

from hipace_utils.compiling import compiled


@compiled
def gram_matrices(vectors: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """[group, member, member]: inner products, in float64, of the `vectors` in each group."""
    groups, members = rows.shape
    gram = np.empty((groups, members, members))
    for group in range(groups):
        for i in range(members):
            first = vectors[rows[group, i]]
            for j in range(i + 1):
                second = vectors[rows[group, j]]
                total = 0.0
                for axis in range(len(first)):
                    total += np.float64(first[axis]) * np.float64(second[axis])
                gram[group, i, j] = gram[group, j, i] = total
    return gram


@compiled
def unit_mixes(vectors: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Rescale `weights` so that each group's mix of its `rows` has length 1.

    Returns the projections on that mix, in float64, of every row of the group but the last.
    """
    groups, members = rows.shape
    width = vectors.shape[1]
    along = np.empty((groups, members - 1))
    mix = np.empty(width)
    for group in range(groups):
        for axis in range(width):
            mix[axis] = 0
        for i in range(members):
            word, weight = vectors[rows[group, i]], weights[group, i]
            for axis in range(width):
                mix[axis] += weight * word[axis]
        total = 1e-30
        for axis in range(width):
            total += mix[axis] * mix[axis]
        scale = total**-0.5
        for i in range(members):
            weights[group, i] *= scale
        for i in range(members - 1):
            word, total = vectors[rows[group, i]], 0.0
            for axis in range(width):
                total += mix[axis] * word[axis]
            along[group, i] = total * scale
    return along


@compiled
def raise_maxima(
    projections: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    along: np.ndarray,
    best: np.ndarray,
) -> None:
    """Raise `best` [group, member] to the largest product with any of a block of atoms.

    `projections` is [word, atom]. A group's parent direction is its `rows` mixed by `weights`, and
    takes the last column of `best`. Child `i`'s residual is its row less `along[i]` parents.
    """
    groups, members = rows.shape
    atoms = projections.shape[1]
    parent = np.empty(atoms, np.float32)
    for group in range(groups):
        for atom in range(atoms):
            parent[atom] = 0
        for i in range(members):
            word, weight = projections[rows[group, i]], weights[group, i]
            if weight != 0:
                for atom in range(atoms):
                    parent[atom] += weight * word[atom]
        for i in range(members - 1):
            word, share, top = projections[rows[group, i]], along[group, i], best[group, i]
            for atom in range(atoms):
                value = word[atom] - share * parent[atom]
                top = value if value > top else top
            best[group, i] = top
        top = best[group, members - 1]
        for atom in range(atoms):
            top = parent[atom] if parent[atom] > top else top
        best[group, members - 1] = top
