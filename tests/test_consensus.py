"""Consensus and the shared share, on planted codes and against their definitions."""

from collections import Counter

import numpy as np
import pytest
from scipy import sparse

from hipace_utils.families.family import Layout
from hipace_utils.metrics.consensus import consensus, shared_shares, strongest_latents


def test_consensus_counts_the_modal_winner_and_never_a_silent_prompt():
    codes = sparse.csr_array(
        np.array([[0, 2, 1], [0, 3, 0], [0, 0, 0], [0, 1, 0], [0, 1, 5], [0, 0, 0]], float)
    )
    layout = Layout(np.array([0, 1, 2, 2]), np.array([3, 1]), np.array([0, 0]))
    modal, share = consensus(strongest_latents(codes, words=3), layout)
    assert modal[0] == 1
    assert share.tolist() == [0.5, 0]


def test_the_shared_share_tells_a_parent_latent_from_child_latents_and_ignores_generic_ones():
    parent = np.array([[3], [3], [3], [0], [0], [0]])
    codes = sparse.csr_array(np.hstack([parent, np.eye(6), np.full((6, 1), 9)]))
    layout = Layout(np.arange(6), np.array([3, 3]), np.array([0, 0]))
    assert shared_shares(codes, layout) == pytest.approx([0.75, 0])


@pytest.mark.parametrize("seed", range(5))
def test_both_follow_their_definitions_for_overlapping_families_and_a_silent_one(seed):
    rng = np.random.default_rng(seed)
    codes = rng.random((3, 12, 200)) * (rng.random((3, 12, 200)) < 0.04)
    codes[:, 10:] = 0
    members = [[0, 1, 2, 3, 4], [3, 4, 5, 6], [7, 8, 9], [10, 11]]
    layout = Layout(np.concatenate(members), np.array([5, 4, 3, 2]), np.zeros(4, int))
    strongest = strongest_latents(sparse.csr_array(codes.reshape(36, -1)), words=12)
    agreement = consensus(strongest, layout)[1]
    shares = shared_shares(sparse.csr_array(codes.mean(0)), layout)

    for family, rows in enumerate(members):
        prompts = codes[:, rows].reshape(-1, 200)
        wins = Counter(prompt.argmax() for prompt in prompts if prompt.any())
        assert agreement[family] == max(wins.values(), default=0) / len(prompts)

        own, others = codes.mean(0)[rows], np.delete(codes.mean(0), rows, axis=0)
        specific = own[:, own.mean(0) >= 5 * others.mean(0)]
        shared = specific[:, specific.sum(0) >= 2 * specific.max(0)]
        assert shares[family] == pytest.approx(shared.sum() / (specific.sum() or 1))
