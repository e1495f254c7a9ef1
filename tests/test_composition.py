"""Composition, on dictionaries whose response is known."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.stats import spearmanr

from hipace_utils.keys import digest
from hipace_utils.saes.dictionary import Dictionary, topk_sae
from hipace_utils.evaluation import composition as c
from hipace_utils.evaluation.directions import ATOM, LATENT
from hipace_utils.metrics.latents import NO_LATENT
from hipace_utils.families.family import Layout
from hipace_utils.families.family import Family, vocabulary
from hipace_utils.model.info import Site, paper_model
from hipace_utils.steps.composition import UNSEEN, composition_table
from hipace_utils.steps.words import WordVectors

SIZES = [4, 6, 7]
FAMILIES = [
    Family(f"parent{f}", tuple(f"child{f}{i}" for i in range(size)), "own")
    for f, size in enumerate(SIZES)
]


def planted(settings, common, parent, own):
    """The table for words made of a common axis, their family's and their own, an atom each."""
    words = vocabulary(FAMILIES)
    axes = np.eye(1 + len(SIZES) + sum(SIZES), dtype=np.float32)
    owners = np.repeat(np.arange(len(SIZES)), SIZES)
    children = common * axes[0] + parent * axes[1 + owners] + own * axes[1 + len(SIZES) :]
    vectors = np.vstack([children, axes[1 : 1 + len(SIZES)]])
    atoms, zero = torch.tensor(axes), torch.zeros(len(axes))
    dictionary = Dictionary(
        name="axes",
        id=digest(axes),
        site=Site(paper_model(), "blocks.6.hook_resid_post"),
        architecture="topk",
        width=len(axes),
        budget=8,
        weight=lambda _: axes,
        module=lambda: topk_sae(atoms, atoms, zero, zero, 8),
    )
    found = WordVectors(digest(vectors), words, vectors[None])
    table = composition_table(dictionary, found, FAMILIES, "mean", settings)
    return table.set_index(["reader", "sums"]).sort_index()


def test_a_true_parent_atom_counts_its_children_and_no_other_words(quick):
    table = planted(quick, common=0, parent=2, own=1)
    for reader in (ATOM, LATENT, UNSEEN):
        np.testing.assert_allclose(table.loc[(reader, c.SIBLINGS), ["rho", "rise"]] - [1, 6], 0)
        np.testing.assert_allclose(table.loc[(reader, c.UNRELATED), ["rho", "rise"]], 0)
    assert list(table.loc[(UNSEEN, c.SIBLINGS), "family"]) == ["parent1", "parent2"]
    at_one_norm = 2 * 4 * np.sqrt(5 / (4 * 16 + 4))
    np.testing.assert_allclose(table.loc[(ATOM, c.RESCALED), "k=4"], at_one_norm, rtol=1e-5)


def test_an_atom_that_all_words_share_rises_as_much_for_unrelated_words(quick):
    table = planted(quick, common=5, parent=0, own=1)
    for sums in (c.SIBLINGS, c.UNRELATED):
        np.testing.assert_allclose(table.loc[(ATOM, sums), "rise"], 15)


def test_a_latent_of_one_word_responds_only_if_it_was_chosen_on_the_summed_words(quick):
    table = planted(quick, common=0, parent=0, own=1)
    assert table.loc[(LATENT, c.SIBLINGS), "k=4"].min() > 0
    assert table.loc[(UNSEEN, c.SIBLINGS), "k=4"].max() == 0


@given(st.lists(st.integers(4, 9), min_size=3, max_size=5), st.integers(0, 1000))
def test_subsets_hold_distinct_words_of_the_right_families(sizes, seed):
    layout = Layout(np.arange(sum(sizes)), np.array(sizes), np.arange(len(sizes)))
    family = np.arange(len(sizes))[:, None, None]
    for kind, places in c.draw_subsets(layout, seed, 3).items():
        assert ((layout.owners[places] == family) == (kind == c.SIBLINGS)).all()
        assert (np.diff(np.sort(places)) > 0).all()


def test_a_family_without_a_latent_has_no_response():
    sums, latents = np.ones((2, 3, 4, 5)), np.array([[[4], [NO_LATENT]]])
    found = c.responses(sums, latents, sparse.csr_array)
    np.testing.assert_array_equal(found, [[[1] * 4, [0] * 4]])


def test_the_trend_is_scipys_correlation_and_zero_for_a_constant_response():
    table = c.trend(np.array([[0, 0, 3, 2], [5, 5, 5, 5.0]]))
    assert list(table.rho) == pytest.approx([spearmanr(c.COUNTS, [0, 0, 3, 2]).statistic, 0])
    assert list(table.rise) == [2, 0]
