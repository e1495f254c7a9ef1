"""The cached sibling nulls of a dictionary."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from hipace_utils import cache
from hipace_utils.dictionaries.dictionary import Dictionary
from hipace_utils.evaluation.layout import Layout
from hipace_utils.evaluation.nulls import NoNullError, SiblingNulls, null_statistics, shuffled
from hipace_utils.families.family import Family
from hipace_utils.progress import progress
from hipace_utils.settings import Estimator, Settings
from hipace_utils.steps.words import WordVectors


def scored_draws(
    dictionary: Dictionary,
    vectors: WordVectors,
    layout: Layout,
    estimator: Estimator,
    draws: Iterable[np.ndarray],
    settings: Settings,
) -> dict[str, Any]:
    """The fields of `SiblingNulls`, computed on the settings' device."""
    from hipace_utils.hardware import pick_device

    device = pick_device(settings.device)
    gpu = None if device.type == "cpu" else device
    return asdict(null_statistics(vectors.mean, dictionary.atoms, layout, estimator, draws, gpu))


def sibling_nulls(
    dictionary: Dictionary,
    vectors: WordVectors,
    families: Sequence[Family],
    estimator: Estimator,
    settings: Settings,
) -> SiblingNulls | None:
    """Both nulls, from `settings.draws` shuffles among `families`.

    None if they cannot be shuffled: one has over half of the children, or they overlap too much.
    """

    def compute() -> dict[str, Any]:
        layout = vectors.layout(families)
        draws = progress(shuffled(layout, settings.draws, settings.seed), "Nulls", settings.draws)
        return scored_draws(dictionary, vectors, layout, estimator, draws, settings)

    key = [dictionary.id, vectors.id, list(families), estimator, settings.draws, settings.seed]
    try:
        found = cache.arrays("sibling-nulls", 1, key, compute)
    except NoNullError:
        return None
    return SiblingNulls(float(found["observed"]), found["fixed"], found["recomputed"])
