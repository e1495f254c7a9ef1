"""The score on worlds whose codes are written by hand, so that the truth is known."""

import numpy as np
import pytest
from babel import Locale
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from hipace_utils import builtin
from hipace_utils.families import wordnet
from hipace_utils.families.family import nested, vocabulary
from hipace_utils.metrics.absorption import Words, fraction, judge
from hipace_utils.metrics.absorption_tables import tabulate
from hipace_utils.stats import unit

AXES = np.eye(96, dtype=np.float32)
FRUIT, FOOD = AXES[:2]
WORDS = [f"w{n}" for n in range(12)]
OWN = dict(zip(WORDS, AXES[10:], strict=False))
STRANGERS = [f"b{n}" for n in range(200)]


def score(latents, tree=None, vectors=None, dense=(), in_background=None):
    """`latents` lists each one's atom and its activation on each word."""
    families = nested(tree or {"fruit": WORDS})
    names, rng = vocabulary(families), np.random.default_rng(0)
    vectors = vectors or {word: 10 * FRUIT + 6 * OWN[word] for word in WORDS}

    def words(names, means, codes):
        x = np.array([means] * 4) + 0.01 * rng.standard_normal((4, len(names), 96))
        return Words(names, x.astype(np.float32), sparse.csr_array(np.tile(codes, (4, 1))))

    codes = [[float(on.get(word, 0)) for _, on in latents] for word in names]
    elsewhere = np.zeros((200, len(latents)))
    for latent, count in (in_background or {}).items():
        elsewhere[:count, latent] = 5
    noise = rng.standard_normal((200, 96))
    density = np.isin(range(len(latents)), dense) * 0.5
    atoms = unit(np.array([atom for atom, _ in latents]))
    own = words(names, [vectors.get(word, 0 * FRUIT) for word in names], codes)
    others = words(STRANGERS, noise - noise.mean(0), elsewhere)
    return tabulate(families, judge(families, own, others, atoms, density, 0), 0)


def on(words, value=10):
    return dict.fromkeys(words, value)


def absorber(word, taken=10):
    atom = taken * FRUIT + 6 * OWN[word]
    return atom, {word: np.linalg.norm(atom)}


def test_a_planted_word_is_absorbed_by_its_own_latent_and_the_rest_are_carried():
    found = score([(FRUIT, on(WORDS[1:])), absorber("w0")])
    assert found.words["absorbed"].tolist() == [4] + [0] * 11
    assert found.words["carried"].tolist() == [0] + [4] * 11
    assert found.words["absorber"].dropna().to_dict() == {0: 1}
    assert (
        found.measures["absorption"] == found.measures["full_absorption"] == pytest.approx(1 / 12)
    )
    assert found.measures["absorption_low"] < 1 / 12 < found.measures["absorption_high"]


@pytest.mark.parametrize(("taken", "share", "carried"), [(3, 0, 4), (6, 0.6, 4), (9.9, 0.99, 0)])
def test_a_part_is_recovered_above_the_floor_and_a_trace_is_no_firing(taken, share, carried):
    found = score([(FRUIT, on(WORDS) | {"w0": 10 - taken}), absorber("w0", taken)])
    assert found.words["absorption"][0] == pytest.approx(share, abs=0.02)
    assert found.words["carried"][0] == carried


@pytest.mark.parametrize("pieces", [1, 2, 3, 4])
def test_a_split_feature_is_not_absorption(pieces):
    found = score([(FRUIT, on(WORDS[start::pieces])) for start in range(pieces)])
    assert (found.measures["absorption"], found.measures["miss_rate"]) == (0, 0)


@pytest.mark.parametrize("how", [{"dense": [1]}, {"in_background": {1: 20}}])
def test_a_dense_latent_is_neither_an_absorber_nor_the_familys_latent(how):
    found = score([(FRUIT, on(WORDS[2:])), (FRUIT, on(WORDS))], **how)
    assert found.words["missed"].tolist() == [4, 4] + [0] * 10
    assert (found.measures["absorption"], found.families["latents"][0]) == (0, "0")


def test_an_sae_with_a_latent_for_each_word_and_none_for_the_family_gets_no_score():
    found = score([absorber(word) for word in WORDS])
    assert found.families["status"][0] == "no latent"
    assert (found.measures["absorption"], found.measures["miss_rate"]) == (None, 1)


def test_words_with_nothing_in_common_are_not_represented():
    found = score([(FRUIT, on(WORDS))], vectors={word: 10 * OWN[word] for word in WORDS})
    assert (found.measures["represented"], found.words["prompts"].sum()) == (0, 0)


def test_an_ancestors_latent_neither_serves_nor_absorbs_the_family_below():
    tree = {"food": ["fruit", *WORDS[6:]], "fruit": WORDS[:6]}
    vectors = {w: 10 * FOOD + 10 * FRUIT * (w in WORDS[:6]) + 3 * OWN[w] for w in WORDS}
    latents = [(FOOD, on(WORDS)), (FRUIT, on(WORDS[1:6]))]
    found = score(latents, tree, vectors)
    assert found.families["latents"].tolist() == ["0", "1"]
    assert found.families["within"].tolist() == ["", "food"]
    w0 = found.words.set_index(["family", "word"]).loc["fruit", "w0"]
    assert (w0["missed"], w0["also_in"]) == (4, "food")
    unrelated = score(latents[:1], {"a": WORDS[:6], "b": WORDS[6:]}, vectors)
    assert unrelated.families["shares_latent_with"].tolist() == ["b", "a"]


def test_a_familys_result_does_not_depend_on_its_order_or_on_other_families():
    latents = [(FRUIT, on(WORDS[2:]) | {"w1": 4}), absorber("w0"), absorber("w1", 6)]
    alone = score(latents).families.iloc[0]
    among = score(latents, {"other": WORDS[:5], "fruit": WORDS[::-1]}).families.iloc[1]
    assert among["absorption"] == pytest.approx(alone["absorption"], abs=1e-3)


@given(st.floats(0.1, 9), st.floats(0, 9), st.lists(st.floats(0, 9), max_size=6))
def test_the_fraction_is_its_definition(projection, main, others):
    largest = sum(sorted(others)[-3:])
    taken = min(largest, projection - main)
    wanted = 0 if main >= projection or largest < 0.4 * projection else taken / (taken + main)
    found = fraction(np.array([projection]), np.array([main]), np.array([others]))
    assert found == pytest.approx([wanted])


def test_the_concepts_are_many_and_those_credited_to_public_data_stand_in_it():
    families, file = builtin.concept_families(), builtin.concept_file()
    assert sum(len(family.children) >= 10 for family in families) >= 100
    assert not set(vocabulary(families)) & set(file["background"])
    english, tree = Locale("en"), file["development"] | file["confirmation"]
    names = [english.months["format"]["wide"], english.days["format"]["wide"]]
    names += [english.territories, english.languages, english.currencies]
    cldr = {name for kind in names for name in kind.values()}
    cldr |= {name.lower().split()[-1] for name in english.currencies.values()}
    for parent, source in file["checked"].items():
        known = cldr
        if source != "CLDR":
            synset = wordnet.reader().synset(source)
            below = synset.closure(lambda s: s.hyponyms() + s.instance_hyponyms())
            known = {name.replace("_", " ") for s in below for name in s.lemma_names()}
        assert set(tree[parent]) <= known
