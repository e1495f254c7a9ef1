import numpy as np
import pytest
import torch
from sae_lens import (
    GatedSAE,
    GatedSAEConfig,
    JumpReLUSAE,
    JumpReLUSAEConfig,
    StandardSAE,
    StandardSAEConfig,
)

from hipace_utils.saes.controls import CONTROLS, TOKENS
from hipace_utils.saes.dictionary import open_stored, store
from hipace_utils.stats import unit
from hipace_utils.evaluation.family_test import FEWEST_FAMILIES, WORDS
from hipace_utils.metrics.gap import gap_statistic
from hipace_utils.families.family import Family
from hipace_utils.model.corpus import Corpus
from hipace_utils.report.charts.latents import firing_grid
from hipace_utils.report.charts import specification
from hipace_utils.steps.diagnostics import gap_diagnostics
from hipace_utils.saes.locating import control_dictionaries
from hipace_utils.builtin import in_split, noun_families, noun_templates
from hipace_utils.steps.family_test import family_test, word_control
from hipace_utils.steps.gaps import gap_table
from hipace_utils.steps.latents import firing_table, latent_table
from hipace_utils.steps.nulls import sibling_nulls
from hipace_utils.steps.nulls_matched import lexical_traits
from hipace_utils.steps.words import WordVectors, word_codes, word_vectors


@pytest.fixture(scope="module")
def real(quick_saes, quick):
    sae = quick_saes[6]
    families = noun_families(sae.site.model, quick)
    (vectors,) = word_vectors([sae.site], families, noun_templates(), quick)
    return sae, vectors, in_split(families, "discovery")


def test_nulls_and_diagnostics_start_from_the_gap_table_s_statistic(real, quick):
    expected = gap_statistic(gap_table(*real, "mean")).value
    nulls = sibling_nulls(*real, "mean", quick)
    assert nulls.observed == pytest.approx(expected)
    assert len(nulls.fixed) == len(nulls.recomputed) == quick.draws
    assert gap_diagnostics(*real, "mean", 0)["value"][0] == pytest.approx(expected)


def test_too_few_families_get_a_table_but_no_null_and_no_test(real, quick):
    sae, vectors, families = real
    few = [Family("friend", families[0].children[:2], "own"), families[4]]
    assert sibling_nulls(sae, vectors, few, "mean", quick) is None
    assert family_test(sae, vectors, families[: FEWEST_FAMILIES - 1], quick) is None
    assert latent_table(sae, vectors, few, quick)["auc"].isna().tolist() == [True, False]


def test_the_family_test_scores_the_table_s_aucs_against_three_controls(real, quick):
    test = family_test(*real, quick)
    assert test.auc.value == pytest.approx(latent_table(*real, quick)["auc"].mean())
    assert list(test.controls) == [*CONTROLS, WORDS]


def test_each_child_s_strongest_word_atom_is_its_own(real, quick):
    sae, vectors, families = real
    control = word_control(control_dictionaries(sae, quick)[TOKENS], vectors, families, quick)
    words = vectors.mean[vectors.layout(families).children]
    codes = control.encode(words).toarray()
    centred = unit(words - control.weight("b_dec"))
    np.testing.assert_allclose(control.atoms[codes.argmax(1)], centred, atol=1e-5)
    assert np.count_nonzero(codes, axis=1).max() == 2 * sae.budget


def test_the_firing_table_counts_the_templates_in_which_a_latent_fires(real, quick):
    sae, vectors, _ = real
    table = firing_table(*real, quick)
    codes = word_codes(sae, vectors, quick).toarray().reshape(-1, len(vectors.words), sae.width)
    rows = [vectors.words.index(word) for word in table["word"]]
    np.testing.assert_allclose(table["share"], (codes[:, rows, table["latent"]] > 0).mean(0))
    assert specification(firing_grid(table, "meal"), "name", "alt")["params"][0]["value"] == "meal"


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (StandardSAE, StandardSAEConfig),
        (GatedSAE, GatedSAEConfig),
        (JumpReLUSAE, JumpReLUSAEConfig),
    ],
)
def test_planted_family_latents_are_found_in_any_architecture(kind, config, real, quick, tmp_path):
    families = [Family(f"p{f}", tuple(f"{f}-{i}" for i in range(4)), "own") for f in range(6)]
    words = [word for f in families for word in f.children] + [f.parent for f in families]
    axes = np.eye(8, dtype=np.float32)
    prompts = axes[[*np.repeat(np.arange(6), 4), *range(6)]][None]
    sae = kind(config(d_in=8, d_sae=8))
    sae.W_enc.data, sae.W_dec.data = torch.eye(8), torch.eye(8)
    store(sae, real[0].site, tmp_path)
    vectors = WordVectors("planted axes", words, prompts)
    table = latent_table(open_stored(tmp_path, "planted"), vectors, families, quick)
    assert table[["latent", "auc", "holes"]].to_numpy().tolist() == [[f, 1, 0] for f in range(6)]


def test_traits_come_from_the_corpus_and_wordnet_and_may_be_missing(tmp_path):
    (tmp_path / "text.txt").write_text("Entity, entity and zzxq.")
    traits = lexical_traits(["entity", "zzxq"], Corpus(str(tmp_path / "text.txt")))
    np.testing.assert_allclose(traits, [[np.log(3), 0], [np.log(2), np.nan]])
