"""The method that RQ3 defines in its own cells: matching, the family test and planted worlds."""

import ast
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from hipace_utils import lock, sources
from hipace_utils.builtin import wordnet_families
from hipace_utils.families.family import Family, Layout, vocabulary
from hipace_utils.keys import digest
from hipace_utils.model.corpus import Corpus
from hipace_utils.model.info import paper_model
from hipace_utils.saes.dictionary import topk_sae
from hipace_utils.saes.health import TOKENS


def is_definition(node):
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0]).isupper()
    return isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)


@pytest.fixture(scope="module")
def rq3():
    """The chapter's imports, constants, functions and classes, with none of its experiments run."""
    cells = json.loads((sources.ROOT / "notebooks" / "rq3.ipynb").read_bytes())["cells"]
    code = ast.parse("\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "code"))
    code.body = list(filter(is_definition, code.body))
    names = {"__name__": "__main__", "seed": 0, "dictionary_seed": 0}
    exec(compile(code, "rq3.ipynb", "exec"), names)
    return SimpleNamespace(**names)


def test_traits_come_from_the_corpus_and_wordnet_and_may_be_missing(rq3, tmp_path):
    (tmp_path / "text.txt").write_text("Entity, entity and zzxq.")
    traits = rq3.lexical_traits(["entity", "zzxq"], Corpus(str(tmp_path / "text.txt")))
    np.testing.assert_allclose(traits, [[np.log(3), 0], [np.log(2), np.nan]])


def test_overlap_counts_the_parent_and_the_siblings_but_not_the_replaced_child(rq3):
    found = rq3.overlaps([Family("bat", ("cat", "cab"), "own")], ["cat", "dog"])
    np.testing.assert_allclose(found, [[2 / 3, 0], [1, 0]])


def test_matched_groups_hold_distinct_strangers_from_among_the_nearest(rq3):
    own = np.random.default_rng(0).normal(size=(300, 4))
    layout = Layout(np.arange(300), np.full(60, 5), np.zeros(60, int))
    draws = np.array(list(rq3.matched_draws(layout, np.tile(own, (300, 1, 1)), own, 100, 0)))
    assert (layout.owners[draws] != layout.owners).all()
    assert (np.diff(np.sort(draws.reshape(-1, 5))) > 0).all()
    distances = np.linalg.norm((own[5:] - own[0]) * [1, 1, 1, 3], axis=1)
    assert set(draws[:, 0]) == set(5 + np.argsort(distances)[:10])


def test_a_dictionary_must_beat_every_control_and_does_not_beat_itself(rq3):
    auc = np.linspace(0.5, 1, 12)
    weak = {"SAE": auc} | dict.fromkeys([*rq3.CONTROLS, rq3.WORDS], 0.9 * auc)
    assert rq3.rejects(*rq3.family_test(weak).values())
    assert not rq3.rejects(*rq3.family_test(weak | {rq3.WORDS: auc}).values())


def test_the_whitened_encoder_ignores_a_dominant_axis(rq3):
    sample = np.random.default_rng(0).normal(0, [100, 1, 1, 1, 1], (5000, 5)).astype(np.float32)
    (response,) = rq3.whitened(np.array([[1, 1, 0, 0, 0]], dtype=np.float32), sample) @ sample.T
    assert np.corrcoef(response, sample[:, 1])[0, 1] > 0.99


def test_word_atoms_keep_the_width_however_many_words_there_are(rq3):
    words, sample = np.eye(8), np.zeros((2, 8))
    assert rq3.with_word_atoms(np.zeros((3, 8)), words, sample).sum() == 3
    assert rq3.with_word_atoms(np.zeros((20, 8)), words, sample).sum(0).tolist() == [1] * 8


def test_the_chapter_s_encoder_equals_a_saelens_topk(rq3):
    import torch

    x, encoder = np.random.default_rng(0).standard_normal((2, 40, 8), dtype=np.float32)
    rows, centre = torch.tensor(encoder), torch.tensor(x.mean(0))
    expected = topk_sae(rows, rows, centre, torch.zeros(40), 20).encode(torch.tensor(x))
    np.testing.assert_allclose(rq3.top_k(x, encoder, x, 20).toarray(), expected.detach(), atol=1e-5)


def test_the_word_control_gives_every_child_a_strongest_latent_of_its_own(rq3, quick_runs):
    run = quick_runs[6].split("discovery")
    strongest = rq3.word_control(run)[run.layout.children].argmax(1)
    assert sorted(strongest) == list(range(len(strongest)))


def test_too_few_families_are_refused(rq3, quick_runs):
    run = quick_runs[6]
    with pytest.raises(rq3.HipaceError, match="Too few families"):
        rq3.family_aucs(run.replace(families=run.families[:9]))


def test_the_dominant_axis_holds_over_half_of_the_variance(rq3):
    variances = np.linalg.eigvalsh(np.cov(rq3.World(rq3.AXIS, 50, 0).sample.T))
    assert variances[-1] > variances.sum() / 2


def test_only_the_family_test_tells_family_atoms_from_a_good_fit(rq3):
    outcomes = rq3.trials(range(5000, 5006), 30, [rq3.FITTED, rq3.CHILDREN, rq3.EVERY], False)
    rate = outcomes.groupby(["test", "dictionary"]).rejects.mean()
    assert rate["family test", rq3.FITTED] == rate["family test", rq3.CHILDREN] == 0
    assert rate["family test", rq3.EVERY] == 1
    assert rate["latent against controls", rq3.CHILDREN] > 0.5


def test_clustered_words_alone_make_the_paper_s_tests_reject(rq3):
    outcomes = rq3.trials([5000], 50, [TOKENS])
    rejecting = outcomes.test[outcomes.rejects & (outcomes.geometry == rq3.AXIS)]
    assert set(rejecting) == {"interval below 0", rq3.FIXED, "latent against shuffles"}


def test_rates_have_exact_binomial_intervals(rq3):
    (rate,) = rq3.rates(pd.DataFrame({"test": ["a"] * 20, "rejects": False}), "test")
    assert (rate.value, rate.low, rate.high) == (0, 0, pytest.approx(1 - 0.025 ** (1 / 20)))


def test_locked_verbs_share_no_word_with_the_nouns_and_come_last_in_their_templates():
    verbs, nouns = (vocabulary(wordnet_families(paper_model(), pos)) for pos in "vn")
    assert verbs
    assert not set(verbs) & set(nouns)
    assert all(template.endswith(" {}") for template in lock.section("verb_templates"))


def test_the_record_was_made_under_the_sections_that_the_lock_still_holds():
    record = json.loads(lock.PATH.with_name("confirmation.json").read_bytes())
    assert digest(record["section_hashes"]) == record["lock_hash"]
    assert record["section_hashes"].items() <= lock.current()["hashes"].items()
    assert list(map(int, record["scores"])) == lock.section("confirmation")["layers"]
    assert all("AUC less word atoms" in measures for measures in record["scores"].values())
