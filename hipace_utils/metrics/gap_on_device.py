"""The gap's search over atoms, in PyTorch, for a GPU."""

from collections.abc import Sequence

import numpy as np
import torch

_ATOMS_AT_ONCE = 1024
_ROWS_AT_ONCE = 2**15


def largest_products(
    vectors: np.ndarray,
    atoms: np.ndarray,
    mixes: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]],
    device: torch.device,
) -> list[np.ndarray]:
    """`kernels.raise_maxima`'s `best` over all `atoms`, for each `(rows, weights, along)`."""
    words = torch.tensor(vectors, device=device)
    groups = [[torch.tensor(array, device=device) for array in mix] for mix in mixes]
    maxima = [torch.full_like(weights, -torch.inf) for _, weights, _ in groups]
    for block in torch.tensor(atoms, dtype=torch.float32, device=device).split(_ATOMS_AT_ONCE):
        projections = words @ block.T
        for group, found in zip(groups, maxima, strict=True):
            parts = (x.split(max(1, _ROWS_AT_ONCE // found.shape[1])) for x in (*group, found))
            for rows, weights, along, best in zip(*parts, strict=True):
                products = projections[rows]
                parent = weights[:, None] @ products
                products[:, :-1] -= along[..., None] * parent
                products[:, -1:] = parent
                best.clamp_(min=products.amax(-1))
    return [found.cpu().numpy() for found in maxima]
