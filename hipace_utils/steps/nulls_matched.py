"""The cached null whose substitutes match the children that they replace."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from hipace_utils import cache
from hipace_utils.dictionaries.dictionary import Dictionary
from hipace_utils.evaluation.matching import Matching, match
from hipace_utils.evaluation.nulls import SiblingNulls
from hipace_utils.families import wordnet
from hipace_utils.families.family import Family
from hipace_utils.model.text import Corpus
from hipace_utils.progress import progress
from hipace_utils.settings import Estimator, Settings
from hipace_utils.steps.nulls import scored_draws
from hipace_utils.steps.words import WordVectors

_COUNTED_PIECES = 200_000


def lexical_traits(words: Sequence[str], corpus: Corpus) -> pd.DataFrame:
    """Each word's log count in the corpus, and the depth of its first noun sense (NaN if none)."""

    def depth(word: str) -> float:
        senses = wordnet.reader().synsets(word, "n")
        return senses[0].min_depth() if senses else np.nan

    def compute() -> pd.DataFrame:
        pieces = islice(corpus.pieces(), _COUNTED_PIECES)
        counts = Counter(word for piece in pieces for word in re.findall(r"\w+", piece.lower()))
        return pd.DataFrame(
            {
                "log corpus count": np.log1p([counts[word.lower()] for word in words]),
                "WordNet depth": [depth(word) for word in words],
            }
        )

    return cache.table("word-traits", 1, [list(words), corpus.key], compute)


def matching(vectors: WordVectors, families: Sequence[Family], settings: Settings) -> Matching:
    traits = lexical_traits(vectors.words, Corpus(settings.corpus))
    traits["activation norm"] = np.linalg.norm(vectors.mean, axis=1)
    return match(vectors.layout(families), vectors.words, traits)


def matched_null(
    dictionary: Dictionary,
    vectors: WordVectors,
    matched: Matching,
    estimator: Estimator,
    settings: Settings,
) -> SiblingNulls:
    """The statistic of `settings.draws` sets of matched groups. Read its `recomputed` draws."""

    def compute() -> dict[str, Any]:
        draws = progress(
            matched.draws(settings.draws, settings.seed), "Matched null", settings.draws
        )
        return scored_draws(dictionary, vectors, matched.layout, estimator, draws, settings)

    groups = [matched.layout, matched.substitutes]
    key = [dictionary.id, vectors.id, groups, estimator, settings.draws, settings.seed]
    found = cache.arrays("matched-null", 1, key, compute)
    return SiblingNulls(float(found["observed"]), found["fixed"], found["recomputed"])
