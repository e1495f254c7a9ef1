"""Exact non-negative coding under a price per atom, by trying every support."""

import numpy as np
from numba import njit

from hipace_utils.errors import HipaceError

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
