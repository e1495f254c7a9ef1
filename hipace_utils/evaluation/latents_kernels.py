"""The inner loops of the family latent. Each costs only the activations that are not zero.

`rows` is a CSR matrix [word, latent] as `(starts, latents, values)`, and `totals` its column sums.
"""

import numpy as np

from hipace_utils.compiling import compiled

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
