import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from hipace_utils.saes.controls import COVARIANCE, TOKENS, control_atoms
from hipace_utils.stats import unit
from hipace_utils.evaluation import gap_on_device
from hipace_utils.metrics.consensus import consensus, residual_share, strongest_latents
from hipace_utils.metrics.gap import parent_directions, score
from hipace_utils.families.family import Layout
from hipace_utils.metrics.consensus import shared_shares
from hipace_utils.settings import ESTIMATORS


def by_definition(h, parent_word, atoms, estimator):
    pc1 = np.linalg.svd(h - h.mean(0), full_matrices=False)[2][0]
    v = unit(
        {"mean": h.mean(0), "word": parent_word, "pc1": pc1 * np.sign(pc1 @ h.mean(0))}[estimator]
    )
    p = h @ v
    r = h - np.outer(p, v)
    squared = np.mean(np.sum(r**2, 1)) / np.mean(p**2)
    return v, squared * len(h) / (len(h) - 1), (atoms @ v).max() - (unit(r) @ atoms.T).max(1).mean()


@given(
    st.integers(0, 999),
    st.lists(st.integers(2, 9), min_size=1, max_size=5),
    st.sampled_from(ESTIMATORS),
)
def test_the_fast_score_equals_the_definition(seed, sizes, estimator):
    rng = np.random.default_rng(seed)
    vectors = (rng.normal(size=(60, 24)) + 3 * rng.normal(size=24)).astype(np.float32)
    atoms = unit(rng.normal(size=(301, 24))).astype(np.float32)
    order = rng.permutation(60)
    layout = Layout(order[: sum(sizes)], np.array(sizes), order[-len(sizes) :])
    scores = score(vectors, atoms, layout, estimator)
    directions = parent_directions(vectors, layout, estimator)
    for f, members in enumerate(layout.members):
        exact = vectors.astype(float)
        v, threshold, gap = by_definition(
            exact[members], exact[layout.parents[f]], atoms, estimator
        )
        assert directions[f] == pytest.approx(v, abs=1e-5)
        assert scores.lambda_c[f] == pytest.approx(threshold, rel=1e-6)
        assert scores.gap[f] == pytest.approx(gap, abs=1e-5)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_the_search_for_a_gpu_scores_draws_as_the_compiled_one_does(estimator, monkeypatch):
    monkeypatch.setattr(gap_on_device, "_ROWS_AT_ONCE", 20)
    rng = np.random.default_rng(0)
    vectors = (1 + rng.normal(size=(60, 24))).astype(np.float32)
    atoms = unit(rng.normal(size=(2500, 24)))
    layout = Layout(np.arange(40), np.array([4, 25, 4, 7]), np.arange(56, 60))
    draws = np.array([rng.permutation(40) for _ in range(9)])
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    on_device = score(vectors, atoms, layout, estimator, draws, device)
    compiled = score(vectors, atoms, layout, estimator, draws)
    assert np.array(on_device) == pytest.approx(np.array(compiled), abs=1e-5)


def test_a_planted_family_gives_back_its_alpha_and_the_sign_of_its_gap():
    frame = np.eye(6, dtype=np.float32)
    vectors = np.vstack([frame[0] + 0.5 * frame[1:5], frame[0]])
    layout = Layout(np.arange(4), np.array([4]), np.array([4]))
    with_parent = score(vectors, frame[[0, 5]], layout, "word")
    assert (with_parent.alpha[0], with_parent.lambda_c[0]) == pytest.approx((0.5, 1 / 3))
    assert with_parent.gap[0] == pytest.approx(1)
    assert score(vectors, frame[1:], layout, "word").gap[0] == pytest.approx(-1)


@pytest.mark.parametrize("kind", [COVARIANCE, TOKENS])
def test_control_atoms_follow_the_covariance_and_ignore_the_mean(kind):
    sample = np.random.default_rng(0).normal(size=(5000, 3)) * [10, 1, 1] + [0, 50, 0]
    atoms = control_atoms(kind, sample.astype(np.float32), 2000, seed=0)
    assert np.linalg.norm(atoms, axis=1) == pytest.approx(1, abs=1e-5)
    assert np.square(atoms).mean(0)[0] > 0.8
    assert abs(atoms.mean(0)).max() < 0.1


def test_consensus_counts_the_modal_winner_and_never_a_silent_prompt():
    codes = sparse.csr_array(
        np.array([[0, 2, 1], [0, 3, 0], [0, 0, 0], [0, 1, 0], [0, 1, 5], [0, 0, 0]], float)
    )
    layout = Layout(np.array([0, 1, 2, 2]), np.array([3, 1]), np.array([0, 0]))
    modal, share = consensus(strongest_latents(codes, words=3), layout)
    assert modal[0] == 1
    assert share.tolist() == [0.5, 0]


def test_the_residual_share_is_one_for_a_difference_of_children_and_zero_for_their_mean():
    vectors = np.eye(5)[0] + 0.5 * np.eye(5)[1:4]
    layout = Layout(np.tile(np.arange(3), 2), np.array([3, 3]), np.array([0, 0]))
    atoms = unit(np.array([vectors[0] - vectors[1], vectors.mean(0)]))
    assert residual_share(vectors, layout, atoms) == pytest.approx([1, 0])


def test_the_shared_share_tells_a_parent_latent_from_child_latents_and_ignores_generic_ones():
    parent = np.array([[3], [3], [3], [0], [0], [0]])
    codes = sparse.csr_array(np.hstack([parent, np.eye(6), np.full((6, 1), 9)]))
    layout = Layout(np.arange(6), np.array([3, 3]), np.array([0, 0]))
    assert shared_shares(codes, layout) == pytest.approx([0.75, 0])
