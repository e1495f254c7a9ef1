"""Exact non-negative coding under a price per atom, by trying every support."""

from typing import NamedTuple

import numpy as np
from numba import njit

from hipace_utils.errors import HipaceError
from hipace_utils.stats import unit
from hipace_utils.toy.generator import Family

WIDEST = 12  # the work doubles with each atom
_DEPENDENT = 1e-9


@njit(error_model="numpy")
def _search(
    gram: np.ndarray, overlap: np.ndarray, price: float, cost: np.ndarray, code: np.ndarray
) -> None:
    """Lower `cost` [sample] from the empty code's, and fill `code` [sample, atom] to match.

    Supports are visited depth first, so each adds one row to its parent's Cholesky factor. The
    best non-negative code is the plain least-squares fit on its own support, so fits with a
    negative coefficient can be passed over.
    """
    width, count = overlap.shape
    factor, along = np.zeros((width, width)), np.zeros((width, count))
    error, solution = np.zeros((width + 1, count)), np.zeros(width)
    support = np.zeros(width, dtype=np.int64)
    for n in range(count):
        error[0, n] = cost[n]
    depth, atom = 0, 0
    while atom < width or depth > 0:
        if atom == width:
            depth -= 1
            atom = support[depth] + 1
            continue
        support[depth] = atom
        outside = gram[atom, atom]
        for i in range(depth):
            entry = gram[atom, support[i]]
            for j in range(i):
                entry -= factor[depth, j] * factor[i, j]
            factor[depth, i] = entry / factor[i, i]
            outside -= factor[depth, i] ** 2
        if outside > _DEPENDENT * gram[atom, atom]:
            factor[depth, depth] = np.sqrt(outside)
            for n in range(count):
                entry = overlap[atom, n]
                for i in range(depth):
                    entry -= factor[depth, i] * along[i, n]
                along[depth, n] = entry / factor[depth, depth]
                error[depth + 1, n] = error[depth, n] - along[depth, n] ** 2
                total = error[depth + 1, n] + price * (depth + 1)
                if total >= cost[n]:
                    continue
                feasible = True
                for i in range(depth, -1, -1):
                    entry = along[i, n]
                    for j in range(i + 1, depth + 1):
                        entry -= factor[j, i] * solution[j]
                    solution[i] = entry / factor[i, i]
                    feasible = feasible and solution[i] > 0
                if feasible:
                    cost[n] = total
                    for j in range(width):
                        code[n, j] = 0.0
                    for i in range(depth + 1):
                        code[n, support[i]] = solution[i]
            depth += 1
        atom += 1


def exact_code(x: np.ndarray, atoms: np.ndarray, price: float) -> tuple[np.ndarray, np.ndarray]:
    """The `z >= 0` that minimises `|x - z atoms|^2 + price |z|_0` for each sample, and its cost.

    `x` is [sample, d] and `atoms` is [dictionary, atom, d]; the results start [dictionary, sample].
    """
    if atoms.shape[-2] > WIDEST:
        raise HipaceError(f"Exact coding takes at most {WIDEST} atoms, not {atoms.shape[-2]}.")
    if not 0 < price < np.inf:
        raise HipaceError(f"The price must be finite and above 0, not {price!r}.")
    gram, overlap = atoms @ atoms.mT, atoms @ x.T
    cost = np.tile(np.square(x).sum(-1), (len(atoms), 1))
    code = np.zeros((*cost.shape, atoms.shape[-2]))
    for i in range(len(atoms)):
        _search(gram[i], overlap[i], float(price), cost[i], code[i])
    return code, cost


_MOST_ROUNDS = 40
_SETTLED = 1e-4  # a relative fall in cost
_ANCHOR = 1e-10  # keeps an atom that no sample uses where it is


class Learned(NamedTuple):
    """A dictionary at one price. `cost` is a mean over all samples, the shares over `k >= 2`."""

    atoms: np.ndarray  # unit [atom, d]
    usage: np.ndarray  # mean activation [atom]
    cost: float
    single: float  # the share of samples that one atom codes
    fewer: float  # the share coded by fewer atoms than they have active children


class Problem:
    """Every active set of a family, weighted by its probability: there is no sampling noise."""

    def __init__(self, family: Family) -> None:
        if family.cell.size > WIDEST:
            raise HipaceError(f"Exact coding takes a size of at most {WIDEST}. Use a smaller one.")
        active, weights = family.every_pattern()
        self.family = family
        self.x, self.weights, self.k = active[1:] @ family.children, weights[1:], active[1:].sum(-1)

    def score(self, atoms: np.ndarray, price: float) -> Learned:
        (code,), (cost,) = exact_code(self.x, atoms[None], price)
        used, several = (code > 0).sum(-1), self.weights * (self.k >= 2)
        single, fewer = (np.average(mask, weights=several) for mask in (used == 1, used < self.k))
        return Learned(atoms, self.weights @ code, cost @ self.weights, single, fewer)

    def refine(self, starts: np.ndarray, price: float) -> Learned:
        """Alternate exact coding with least-squares atoms from each start, and keep the best.

        Neither half of a round can raise the cost.
        """
        atoms, costs = unit(starts), np.full(len(starts), np.inf)
        moving = np.arange(len(starts))
        anchor = _ANCHOR * np.eye(atoms.shape[-2])
        for _ in range(_MOST_ROUNDS):
            code, cost = exact_code(self.x, atoms[moving], price)
            before, costs[moving] = costs[moving], cost @ self.weights
            falling = costs[moving] < before * (1 - _SETTLED)
            moving, code = moving[falling], code[falling]
            if not len(moving):
                break
            weighted = code.mT * self.weights
            target = weighted @ self.x + _ANCHOR * atoms[moving]
            atoms[moving] = unit(np.linalg.solve(weighted @ code + anchor, target))
        return self.score(atoms[costs.argmin()], price)

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The children themselves, then `count` dictionaries of random sums of children.

        Each start has its own density, so they range from near-children to near-centroids.
        """
        size = self.family.cell.size
        chosen = rng.random((count, size, size)) < rng.uniform(0, 0.7, (count, 1, 1))
        weights = (chosen | np.eye(size, dtype=bool)) + 0.05 * rng.random(chosen.shape)
        return np.concatenate([np.eye(size)[None], weights]) @ self.family.children

    def learn(self, prices: np.ndarray, starts: int, rng: np.random.Generator) -> list[Learned]:
        """The best dictionary found at each of the rising `prices`, with one atom for each child.

        Each price also starts from its neighbours' winners, on one pass up and one pass down.
        """
        best: list[Learned] = []
        for price in prices:
            below = [found.atoms[None] for found in best[-1:]]
            best.append(self.refine(np.concatenate([self.starts(starts, rng), *below]), price))
        for i in reversed(range(len(best) - 1)):
            best[i] = self.refine(np.stack([best[i].atoms, best[i + 1].atoms]), prices[i])
        return best
