import numpy as np
import pandas as pd
import pytest
from scipy import stats

from hipace_utils.keys import digest, file_digest
from hipace_utils import cache, lock
from hipace_utils.errors import HipaceError
from hipace_utils.evaluation.calibration import AGAINST_CONTROLS, RECOMMENDED, TESTS, rates, trials
from hipace_utils.evaluation.family_test import (
    FEWEST_FAMILIES,
    WORDS,
    compare,
    whitened_encoder,
    word_atoms,
)
from hipace_utils.evaluation.planted import AXIS, CHILDREN, FITTED, GEOMETRIES, World
from hipace_utils.families.family import vocabulary
from hipace_utils.settings import Settings
from hipace_utils.steps.confirmation import first_scores, verb_scores
from hipace_utils.builtin import locked_families


def test_p_is_the_largest_of_scipy_s_paired_tests_and_skips_unscored_families():
    rng = np.random.default_rng(0)
    auc, weak, strong = rng.normal([[0.8], [0.6], [0.78]], 0.1, (3, 20))
    auc[0] = weak[0] = strong[0] = np.nan
    test = compare(auc, {"weak": weak, "strong": strong})
    expected = stats.ttest_rel(auc[1:], strong[1:], alternative="greater").pvalue
    assert (test.hardest, test.p, test.effect.n) == ("strong", pytest.approx(expected), 19)
    assert test.effect.value == pytest.approx(np.nanmean(auc - strong))


def test_a_dictionary_does_not_beat_itself():
    auc = np.linspace(0.5, 1, 12)
    assert not compare(auc, {"same": auc}).fires


def test_too_few_families_are_refused():
    with pytest.raises(HipaceError, match=f"needs {FEWEST_FAMILIES} families"):
        compare(np.ones(FEWEST_FAMILIES - 1), {"control": np.zeros(FEWEST_FAMILIES - 1)})


def test_the_whitened_encoder_ignores_a_dominant_axis():
    sample = np.random.default_rng(0).normal(0, [100, 1, 1, 1, 1], (5000, 5)).astype(np.float32)
    atom = np.array([[1, 1, 0, 0, 0]], dtype=np.float32)
    (response,) = whitened_encoder(atom, sample) @ sample.T
    assert np.corrcoef(response, sample[:, 1])[0, 1] > 0.99


def test_word_atoms_keep_the_width_however_many_words_there_are():
    words, sample = np.eye(8), np.zeros((2, 8))
    assert word_atoms(words, sample, np.zeros((3, 8)), 0).sum() == 3
    assert word_atoms(words, sample, np.zeros((20, 8)), 0).sum(0).tolist() == [1] * 8


def test_the_dominant_axis_holds_over_half_of_the_variance():
    variances = np.linalg.eigvalsh(np.cov(World(AXIS, 50, 0).sample.T))
    assert variances[-1] > variances.sum() / 2


def test_only_the_family_test_tells_family_atoms_from_a_good_fit():
    kinds, tests = [FITTED, CHILDREN, "every family"], [AGAINST_CONTROLS, RECOMMENDED]
    worlds = [(geometry, 30, seed) for geometry in GEOMETRIES for seed in range(5000, 5006)]
    outcomes = pd.DataFrame(row for world in worlds for row in trials(*world, kinds, tests))
    fired = rates(outcomes, ["test", "dictionary"]).set_index(["test", "dictionary"])["value"]
    assert fired[RECOMMENDED, FITTED] == fired[RECOMMENDED, CHILDREN] == 0
    assert fired[RECOMMENDED, "every family"] == 1
    assert fired[AGAINST_CONTROLS, CHILDREN] > 0.5


def test_clustered_words_alone_fire_the_paper_s_tests():
    rows = trials(AXIS, 50, 5000, ["token atoms"], list(TESTS))
    fired = {row["test"] for row in rows if row["fires"]}
    assert fired == {"interval below 0", "fixed-threshold null", "latent against shuffles"}


def test_rates_have_exact_binomial_intervals():
    (row,) = rates(pd.DataFrame({"test": ["a"] * 20, "fires": False}), ["test"]).itertuples()
    assert (row.value, row.low, row.high) == (0, 0, pytest.approx(1 - 0.025 ** (1 / 20)))


def test_locked_verbs_share_no_word_with_the_nouns_and_come_last_in_their_templates():
    verbs, nouns = (vocabulary(locked_families(f"{pos}_families")) for pos in ("verb", "noun"))
    assert verbs
    assert not set(verbs) & set(nouns)
    assert all(template.endswith(" {}") for template in lock.section("verb_templates"))


def test_a_quick_run_never_scores_the_verbs():
    with pytest.raises(HipaceError, match="quick run"):
        verb_scores({}, Settings(preset="quick"))


def test_the_record_was_made_under_the_sections_that_the_lock_still_holds():
    record, scores = first_scores()
    assert digest(record["section_hashes"]) == record["lock_hash"]
    assert record["section_hashes"].items() <= lock.current()["hashes"].items()
    assert list(scores) == lock.section("confirmation")["layers"]
    assert all(f"AUC less {WORDS}" in measures for measures in scores.values())
