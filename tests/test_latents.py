import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from hipace_utils.families.family import Layout
from hipace_utils.metrics.latents import NO_LATENT, FamilyLatents, word_means
from hipace_utils.metrics.nulls import shuffled


def blocks(families, size):
    return Layout(np.arange(families * size), np.full(families, size), np.zeros(families, int))


def plain_latent(codes, seen, others):
    merit = codes[seen].min(0) + codes[seen].mean(0) - 2 * codes[others].mean(0)
    return np.where(codes[seen].any(0), merit, -np.inf).argmax()


@given(st.integers(0, 999), st.sampled_from([0.15, 0.9]))
def test_latents_and_aucs_equal_brute_force_and_mann_whitney(seed, density):
    rng = np.random.default_rng(seed)
    codes = rng.random((40, 50)) * (rng.random((40, 50)) < density)
    codes[1] = codes[0]  # ties between words that fire
    groups = [rng.choice(40, size, replace=False) for size in (2, 3, 4, 7, 12)]  # they overlap
    layout = Layout(np.concatenate(groups), np.array([len(g) for g in groups]), np.zeros(5, int))
    found = FamilyLatents(sparse.csr_array(codes), layout, seed)
    keys = np.random.default_rng(seed).random((10, len(layout.children)))
    latents, aucs = found.latents(), found.auc()
    assert np.isnan(aucs[:2]).all()
    for family, (own, start) in enumerate(zip(groups, layout.starts, strict=True)):
        others = np.setdiff1d(layout.children, own)
        assert latents[family] == plain_latent(codes, own, others)
        if len(own) >= 4:
            orders = own[np.argsort(keys[:, start : start + len(own)])]
            seen, unseen = np.split(orders, [(len(own) + 1) // 2], axis=1)
            chosen = np.array([[plain_latent(codes, half, others)] for half in seen])
            wins = stats.mannwhitneyu(
                codes[unseen, chosen], codes[others, chosen], axis=1, method="asymptotic"
            )
            assert aucs[family] == pytest.approx(
                wins.statistic.mean() / unseen[0].size / len(others)
            )


def test_a_latent_for_each_family_scores_one_and_shuffles_near_a_half():
    layout = blocks(30, 6)
    found = FamilyLatents(sparse.csr_array(np.eye(30)[layout.owners]), layout)
    assert list(found.latents()) == list(range(30))
    np.testing.assert_allclose(found.auc(), 1)
    shuffles = [found.auc(draw) for draw in shuffled(layout, 50, 0)]
    assert np.mean(shuffles) == pytest.approx(0.5, abs=0.05)


def test_a_latent_for_each_word_finds_no_sibling():
    found = FamilyLatents(sparse.eye_array(60, format="csr"), blocks(10, 6))
    np.testing.assert_allclose(found.auc(), 0.5)


def test_a_silent_dictionary_has_no_latent_and_scores_a_half():
    found = FamilyLatents(sparse.csr_array((12, 5)), blocks(3, 4))
    assert list(found.latents()) == [NO_LATENT] * 3
    np.testing.assert_allclose(found.auc(), 0.5)


def test_a_lone_family_has_a_latent_but_no_auc():
    found = FamilyLatents(sparse.csr_array(np.ones((6, 1))), blocks(1, 6))
    assert found.latents()[0] == 0
    assert np.isnan(found.auc()[0])


def test_word_means_average_over_templates():
    codes = np.random.default_rng(0).random((3, 5, 4))
    found = word_means(sparse.csr_array(codes.reshape(15, 4)), 5)
    np.testing.assert_allclose(found.toarray(), codes.mean(0))
