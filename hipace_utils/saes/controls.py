"""Dictionaries that learned nothing, against which an SAE's results are read."""

from functools import cache
from typing import Any

import numpy as np

from hipace_utils.keys import digest
from hipace_utils.model.corpus import samples
from hipace_utils.saes.dictionary import Dictionary, topk_sae
from hipace_utils.saes.health import health
from hipace_utils.settings import Settings
from hipace_utils.stats import unit

COVARIANCE, TOKENS = "covariance atoms", "token atoms"
CONTROLS = (COVARIANCE, TOKENS)


def control_atoms(kind: str, sample: np.ndarray, width: int, seed: int) -> np.ndarray:
    """Unit atoms: Gaussian with the covariance of `sample`, or its own rows, centred."""
    rng = np.random.default_rng(seed)
    centred = sample - sample.mean(0)
    if kind == TOKENS:
        return unit(centred[rng.choice(len(sample), width, replace=width > len(sample))])
    variances, axes = np.linalg.eigh((centred.T @ centred).astype(float))
    # The symmetric root does not depend on the signs that LAPACK gives the axes.
    root = (axes * np.sqrt(variances.clip(0))) @ axes.T
    return unit(rng.standard_normal((width, len(root)), dtype=np.float32) @ root.astype(np.float32))


def control(kind: str, dictionary: Dictionary, settings: Settings) -> Dictionary:
    """One of the same width and sparsity, which encodes by TopK of `(x - corpus mean) atoms^T`."""
    site, width, seed = dictionary.site, dictionary.width, settings.dictionary_seed
    (sample,) = samples([site], settings, at_least=width)
    budget = dictionary.budget or max(1, round(health(dictionary, settings).l0))

    @cache
    def atoms() -> np.ndarray:
        return control_atoms(kind, sample.activations, width, seed)

    def module() -> Any:
        import torch

        rows = torch.from_numpy(atoms())
        return topk_sae(
            rows, rows, torch.tensor(sample.activations.mean(0)), torch.zeros(width), budget
        )

    return Dictionary(
        name=kind,
        id=digest([kind, sample, width, budget, seed]),
        site=site,
        architecture="topk",
        width=width,
        budget=budget,
        weight=lambda key: {"W_dec": atoms(), "W_enc": atoms().T}[key],
        module=module,
    )
