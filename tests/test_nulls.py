import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hipace_utils.families.family import Layout
from hipace_utils.metrics.gap import score
from hipace_utils.metrics.nulls import NoNullError, null_statistics, shuffled
from hipace_utils.settings import ESTIMATORS
from hipace_utils.stats import spearman, unit


def layout_of(groups):
    sizes = np.array([len(group) for group in groups])
    return Layout(np.concatenate(groups), sizes, np.arange(len(groups)))


def disjoint(sizes):
    return layout_of(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]))


def assert_strangers(layout, draw):
    for own, group in zip(layout.members, np.split(draw, layout.starts[1:]), strict=True):
        assert len(set(group)) == len(own)
        assert not set(group) & set(own)


def plain_scores(h, parent, atoms, estimator):
    h = h.astype(float)
    first = np.linalg.svd(h - h.mean(0), full_matrices=False)[2][0]
    v = {"mean": h.mean(0), "pc1": first * np.sign(first @ h.mean(0)), "word": parent}[estimator]
    v = unit(v)
    r = h - np.outer(h @ v, v)
    boundary = np.sum(r**2) / np.sum((h @ v) ** 2) * len(h) / (len(h) - 1)
    return boundary, (atoms @ v).max() - (unit(r) @ atoms.T).max(1).mean()


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_null_groups_score_as_the_definition_says(estimator):
    rng = np.random.default_rng(0)
    layout = disjoint([2, 3, 3, 9, 20, 21])  # two families are larger than the dimension
    vectors = 1 + rng.standard_normal((59, 16), dtype=np.float32)
    layout = Layout(layout.children, layout.sizes, np.full(6, 58))
    atoms = unit(rng.standard_normal((5000, 16), dtype=np.float32))
    draws = np.array(list(shuffled(layout, 3, 0)))
    found = score(vectors, atoms, layout, estimator, draws)
    expected = np.array(
        [
            [plain_scores(vectors[g], vectors[58], atoms, estimator) for g in groups]
            for groups in (np.split(draw, layout.starts[1:]) for draw in draws)
        ]
    )
    np.testing.assert_allclose(found.lambda_c, expected[..., 0], rtol=1e-4)
    np.testing.assert_allclose(found.gap, expected[..., 1], atol=1e-5)


@given(st.lists(st.integers(2, 30), min_size=1, max_size=8), st.integers(0, 99))
def test_a_shuffle_exists_exactly_when_no_family_has_over_half_of_the_words(sizes, seed):
    layout = disjoint(sizes)
    if 2 * max(sizes) > sum(sizes):
        with pytest.raises(NoNullError):
            next(shuffled(layout, 1, seed))
        return
    for draw in shuffled(layout, 5, seed):
        assert sorted(draw) == sorted(layout.children)
        assert_strangers(layout, draw)


def test_a_family_with_exactly_half_of_many_words_is_shuffled():
    layout = disjoint([2000] + [4] * 500)
    assert_strangers(layout, next(shuffled(layout, 1, 0)))


@given(st.integers(0, 999))
def test_a_word_in_several_families_joins_none_of_them_and_no_group_twice(seed):
    rng = np.random.default_rng(seed)
    layout = layout_of([rng.choice(60, rng.integers(2, 8), replace=False) for _ in range(20)])
    for draw in shuffled(layout, 5, seed):
        assert sorted(draw) == sorted(layout.children)
        assert_strangers(layout, draw)


def test_thousands_of_nested_families_are_shuffled():
    leaves = np.split(np.arange(12_000), 2000)
    layout = layout_of([*leaves, *np.split(np.arange(6000), 100), *np.split(np.arange(3000), 3)])
    draw = next(shuffled(layout, 1, 0))
    assert sorted(draw) == sorted(layout.children)
    assert_strangers(layout, draw)


def test_each_draw_s_two_statistics_come_from_its_own_groups_in_every_batch():
    rng = np.random.default_rng(0)
    layout, vectors = disjoint([3, 4, 5] * 4), 1 + rng.standard_normal((48, 8))
    atoms, draws = unit(rng.standard_normal((20, 8))), np.array(list(shuffled(layout, 600, 0)))
    real, null = (score(vectors, atoms, layout, "mean", rows) for rows in (None, draws))
    found = null_statistics(vectors, atoms, layout, "mean", draws, device=None)
    assert found.observed == pytest.approx(spearman(real.lambda_c, real.gap, layout.sizes))
    assert found.fixed == pytest.approx(spearman(real.lambda_c, null.gap, layout.sizes))
    assert found.recomputed == pytest.approx(spearman(null.lambda_c, null.gap, layout.sizes))


def test_a_word_in_every_family_is_refused():
    with pytest.raises(NoNullError, match="Add families"):
        next(shuffled(layout_of([[0, 2 * f + 1, 2 * f + 2] for f in range(6)]), 1, 0))


def test_a_word_goes_to_each_other_family_equally_often():
    layout = disjoint([4] * 6)
    places = [layout.owners[draw == 0][0] for draw in shuffled(layout, 2000, 0)]
    assert stats.chisquare(np.bincount(places)[1:]).pvalue > 0.01


def test_on_shuffled_families_only_the_recomputed_p_is_uniform():
    rng = np.random.default_rng(0)
    vectors = rng.uniform(0.3, 1.5, (150, 1)) + rng.standard_normal((150, 16))
    atoms, nulls = unit(0.3 + rng.standard_normal((64, 16))), []
    for seed in range(150):
        layout = Layout(rng.permutation(150), np.tile([4, 6], 15), np.zeros(30, int))
        nulls.append(null_statistics(vectors, atoms, layout, "mean", shuffled(layout, 19, seed)))

    def uniformity(ps):
        return stats.chisquare(
            np.bincount((np.round(np.array(ps) * 20).astype(int) - 1) // 4, minlength=5)
        )

    assert uniformity([null.recomputed_p for null in nulls]).pvalue > 0.01
    assert uniformity([null.fixed_p for null in nulls]).pvalue < 1e-6


def test_memory_does_not_grow_with_the_draws():
    rng = np.random.default_rng(0)
    layout, vectors = disjoint([6] * 10), rng.standard_normal((60, 8), dtype=np.float32)

    def peak(draws):
        tracemalloc.start()
        null_statistics(vectors, unit(vectors[:16]), layout, "mean", shuffled(layout, draws, 0))
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(1)
    assert peak(2500) < 1.1 * peak(1000)
