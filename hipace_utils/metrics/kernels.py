"""The inner loops of the gap, compiled so that thousands of null draws stay in cache."""

import numpy as np

from hipace_utils.cache import compiled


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


Rows = tuple[np.ndarray, np.ndarray, np.ndarray]


@compiled
def _subtract(rows: Rows, words: np.ndarray, sign: float, totals: np.ndarray) -> None:
    starts, latents, values = rows
    for word in words:
        for entry in range(starts[word], starts[word + 1]):
            totals[latents[entry]] -= sign * values[entry]


@compiled
def _choose(
    rows: Rows, words: np.ndarray, outside: np.ndarray, weight: float, tally: np.ndarray
) -> int:
    """The firing latent with the largest minimum plus mean on `words`, less `weight * outside`.

    `tally` [latent, 3] holds a count, a sum and a minimum; it is all zero before and after.
    """
    starts, latents, values = rows
    for word in words:
        for entry in range(starts[word], starts[word + 1]):
            latent, value = latents[entry], values[entry]
            tally[latent, 2] = min(tally[latent, 2], value) if tally[latent, 0] else value
            tally[latent, 0] += 1
            tally[latent, 1] += value
    best, top = -1, 0.0
    for word in words:
        for entry in range(starts[word], starts[word + 1]):
            latent = latents[entry]
            if tally[latent, 0]:
                least = tally[latent, 2] if tally[latent, 0] == len(words) else 0.0
                merit = least + tally[latent, 1] / len(words) - weight * outside[latent]
                if best < 0 or merit > top:
                    best, top = latent, merit
                tally[latent, 0] = tally[latent, 1] = tally[latent, 2] = 0
    return best


@compiled
def choose_latents(
    rows: Rows,
    totals: np.ndarray,
    penalty: float,
    children: np.ndarray,
    sizes: np.ndarray,
    seen: np.ndarray,
) -> np.ndarray:
    """[split, family]: the latent chosen on each family's first `seen` children, or -1.

    `children` is [split, child]: every row lists the same families, in another order within each.
    """
    chosen = np.empty((len(children), len(sizes)), np.int64)
    tally, outside = np.zeros((len(totals), 3)), totals.copy()
    start = 0
    for family in range(len(sizes)):
        own = children[0, start : start + sizes[family]]
        weight = penalty / max(1, len(rows[0]) - 1 - len(own))
        _subtract(rows, own, 1.0, outside)
        for split in range(len(children)):
            words = children[split, start : start + seen[family]]
            chosen[split, family] = _choose(rows, words, outside, weight, tally)
        _subtract(rows, own, -1.0, outside)
        start += len(own)
    return chosen


_RANDOM_TRIES = 50
_FRESH_STARTS = 20


@compiled
def _fits(entry: int, family: int, owners: np.ndarray, twin: np.ndarray, held: np.ndarray) -> bool:
    """Whether the entry's word is neither a child of `family` nor already in its new group."""
    other = twin[entry]
    while other != entry:
        if owners[other] == family or held[other] == family:
            return False
        other = twin[other]
    return owners[entry] != family


@compiled
def _repair(
    owners: np.ndarray, twin: np.ndarray, held: np.ndarray, rng: np.random.Generator
) -> bool:
    """Swap each misplaced entry with one that suits: a random one, or else the first found."""
    count, partner = len(owners), 0
    for entry in range(count):
        tries = 0
        while not _fits(entry, held[entry], owners, twin, held):
            if tries == _RANDOM_TRIES + count:
                return False
            partner = int(rng.random() * count) if tries < _RANDOM_TRIES else (partner + 1) % count
            if _fits(entry, held[partner], owners, twin, held) and _fits(
                partner, held[entry], owners, twin, held
            ):
                held[entry], held[partner] = held[partner], held[entry]
            tries += 1
    return True


@compiled
def deal(owners: np.ndarray, twin: np.ndarray, held: np.ndarray, rng: np.random.Generator) -> bool:
    """Fill `held` with a new family for each entry, keeping sizes. False if none is found."""
    for entry in range(len(owners)):
        held[entry] = owners[entry]
    for _ in range(_FRESH_STARTS):
        for entry in range(len(owners) - 1, 0, -1):
            other = int(rng.random() * (entry + 1))
            held[entry], held[other] = held[other], held[entry]
        if _repair(owners, twin, held, rng):
            return True
    return False


@compiled
def pick_unused(substitutes: np.ndarray, owners: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each entry, the column of its `wanted`-th substitute that its group does not yet hold."""
    columns = np.empty(len(owners), np.int64)
    first = 0
    for entry in range(len(owners)):
        first = first if owners[entry] == owners[first] else entry
        column, free = -1, -1
        while free < wanted[entry]:
            column, free = column + 1, free + 1
            for earlier in range(first, entry):
                free -= substitutes[earlier, columns[earlier]] == substitutes[entry, column]
        columns[entry] = column
    return columns
