"""The injected directions, the margin, and their statistics."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from hipace_utils.stats import unit
from hipace_utils.errors import HipaceError
from hipace_utils.evaluation import directions as d
from hipace_utils.families.family import Layout
from hipace_utils.evaluation.margins import by_family, margins, signed_effect, summary

SIZES = st.lists(st.integers(4, 7), min_size=3, max_size=5)
SEEDS = st.integers(0, 1000)


def world(sizes, seed):
    rng = np.random.default_rng(seed)
    words = sum(sizes) + len(sizes)
    order = rng.permutation(words)
    layout = Layout(order[: sum(sizes)], np.array(sizes), order[sum(sizes) :])
    return 1 + rng.standard_normal((words, 24)), layout


@given(SIZES, SEEDS)
def test_no_direction_depends_on_the_prompted_child(sizes, seed):
    vectors, layout = world(sizes, seed)
    prompt = seed % sum(sizes)
    before = d.word_directions(vectors, layout, seed)
    vectors[layout.children[prompt]] += 50
    for name, after in d.word_directions(vectors, layout, seed).items():
        np.testing.assert_allclose(after[prompt], before[name][prompt], atol=1e-5, err_msg=name)
        np.testing.assert_allclose(np.linalg.norm(after, axis=1), 1, atol=1e-5)


@given(SIZES, SEEDS)
def test_each_direction_comes_from_the_words_that_its_name_says(sizes, seed):
    vectors, layout = world(sizes, seed)
    found, h = d.word_directions(vectors, layout, seed), vectors[layout.children]
    for prompt, owner in enumerate(layout.owners):
        outside = h[layout.owners != owner]
        siblings = h[(layout.owners == owner) & (np.arange(len(h)) != prompt)]
        others = [h[layout.owners == f].mean(0) for f in range(len(sizes)) if f != owner]
        sources = {
            d.FAMILY: [siblings.mean(0)],
            d.CHILD: siblings,
            d.STRANGER: outside,
            d.OTHER: others,
        }
        for name, allowed in sources.items():
            assert max(unit(np.array(allowed)) @ found[name][prompt]) > 1 - 1e-5
            centred = unit(allowed - outside.mean(0))
            assert max(centred @ found[d.centred(name)][prompt]) > 1 - 1e-5


def test_too_few_families_for_a_control_are_refused():
    with pytest.raises(HipaceError, match="at least 3 families"):
        d.word_directions(*world([4, 4], 0), seed=0)


@pytest.mark.parametrize("form", [str, d.centred])
def test_orthogonalised_directions_are_gram_schmidts(form):
    found = d.word_directions(*world([4, 6, 5], 0), seed=0)
    pairs = {d.PARENT_ONLY: (d.CHILD, d.FAMILY), d.CHILD_ONLY: (d.FAMILY, d.CHILD)}
    for name, pair in pairs.items():
        q, r = np.linalg.qr(np.stack([found[form(part)] for part in pair], -1))
        np.testing.assert_allclose(found[form(name)], q[..., 1] * np.sign(r[:, 1, 1:]), atol=1e-5)


def test_a_prompts_latent_is_chosen_on_its_siblings_alone():
    layout = Layout(np.arange(13), np.array([4, 5, 4]), np.array([13, 14, 15]))
    activations = np.zeros((16, 4))
    activations[:4, 0] = activations[4:9, 1] = 1
    activations[2, 2] = 100  # this word's own latent wins whenever the word has a say
    activations[9, 3] = 1  # the only activation in the last family
    found = d.latent_directions(sparse.csr_array(activations), np.eye(4), layout)
    assert list(found[:9].argmax(1)) == [2, 2, 0, 2, 1, 1, 1, 1, 1]
    np.testing.assert_array_equal(found[9:], [[0, 0, 0, 0]] + 3 * [[0, 0, 0, 1]])


@given(SEEDS)
def test_ablation_sets_one_component_to_its_mean_and_keeps_the_rest(seed):
    x, u, w = np.random.default_rng(seed).standard_normal((3, 9, 6))
    u = unit(u)
    w = d.orthogonalised(w, u)
    edited = x + d.ablation(x, u)
    np.testing.assert_allclose(np.vecdot(edited, u), u @ x.mean(0), atol=1e-9)
    np.testing.assert_allclose(np.vecdot(edited, w), np.vecdot(x, w), atol=1e-9)


@given(SEEDS)
def test_the_margin_is_the_parents_logit_less_the_other_parents_mean(seed):
    rng = np.random.default_rng(seed)
    logits, owners = 800 + rng.standard_normal((5, 3, 4)), rng.integers(4, size=5)
    expected = [x[:, f] - np.delete(x, f, 1).mean(1) for x, f in zip(logits, owners, strict=True)]
    np.testing.assert_allclose(margins(logits, owners), expected, atol=1e-9)


def test_families_count_once_and_the_signed_effect_cancels_damage():
    steering = {"small": [1], "large": [2, 4, 3, 3, 3], "other": [2]}
    trials = pd.DataFrame(
        {"family": family, "strength": strength, "shift": np.sign(strength) * value - 10}
        for family, values in steering.items()
        for value in values
        for strength in (-8, 8)
    )
    shifts = by_family(trials, "strength")
    assert signed_effect(shifts).to_dict() == {"small": 1, "large": 3, "other": 2}
    table = summary(shifts, seed=0).set_index("strength")
    assert table["value"].to_dict() == {-8: -12, 8: -8}
    assert set(table["n"]) == {3}
