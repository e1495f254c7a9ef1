"""Whole audits of real SAEs. The score itself is tested against planted truth elsewhere."""

import csv
import gc
import json
import pickle
import re
import subprocess
import sys
import weakref

import numpy as np
import pandas as pd
import pytest
import sae_lens
import torch
from sae_lens.saes.sae import SAEMetadata

from hipace_utils import HipaceError, audit, compare
from hipace_utils.model.corpus import samples
from hipace_utils.model.info import Site, model_info
from hipace_utils.model.tokenizer import load_tokenizer

HOSTILE = ['</script><script>alert("x")</script>', "=HYPERLINK(A1)", "<img src=x onerror=alert(1)>"]
MONTHS = ["January", "February", "March", "April", "June", "July", "August", "October", "December"]
HOOK = "blocks.6.hook_resid_post"


@pytest.fixture(scope="module")
def sae_folder(quick_saes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saes") / "six"
    quick_saes[6].save(folder)
    return folder


class Planted(torch.nn.Module):
    """Latent 0 is the months', except on June, where latent 1 takes over. Latent 2 is dense."""

    def __init__(self, run):
        super().__init__()
        x = torch.tensor(run.activations[0, [run.words.index(month) for month in MONTHS]])
        centre = torch.tensor(run.sample.activations.mean(0))
        direction = torch.nn.functional.normalize(x.mean(0) - centre, dim=0)
        self.months, self.strength = x, 10 * x.norm(dim=1).mean()
        self.W_dec = torch.nn.Parameter(direction.repeat(3, 1))

    def encode(self, x):
        months = torch.cdist(x, self.months) < 0.5
        june = months[:, MONTHS.index("June")]
        fires = torch.stack([months.any(1) & ~june, june, torch.ones_like(june)], dim=1)
        return fires * self.strength

    def decode(self, codes):
        return codes @ self.W_dec


@pytest.fixture(scope="module")
def months():
    return {"families": {"month": MONTHS}, "templates": ["It happened in {}"], "preset": "quick"}


@pytest.fixture
def planted(sae_folder, months):
    return Planted(audit(sae_folder, **months).experiment)


def test_the_command_writes_format_2_and_python_gives_the_same(hipace, sae_folder, tmp_path):
    out = tmp_path / "command"
    status, said, _ = hipace("audit", sae_folder, "--out", out, "--preset", "quick", "--draws", 20)
    summary = json.loads((out / "summary.json").read_text(), parse_constant=pytest.fail)
    families, words = pd.read_csv(out / "families.csv"), pd.read_csv(out / "words.csv")
    measures = summary["measures"]
    assert status == 0 and summary["format"] == 2 and said.startswith(summary["verdict"])
    assert "quick run" in summary["verdict"]
    assert f"{measures['absorption_low']:.3f} to {measures['absorption_high']:.3f}" in said
    assert {"status", "latent", "alpha", "lambda_c", "gap", "consensus"} <= set(families)
    assert {"token_statistic", "covariance_difference_high", "fvu"} <= set(measures)
    assert measures["absorption"] == pytest.approx(families["absorption"].mean(), abs=1e-5)
    assert words["prompts"].equals(words["carried"] + words["absorbed"] + words["missed"])
    assert summary["provenance"]["families"] == "concepts"

    sae = sae_lens.SAE.load_from_disk(sae_folder)
    in_memory = audit(sae, tmp_path / "python", preset="quick", draws=20)
    assert in_memory.measures == pytest.approx(measures)
    assert in_memory.families["gap"].to_numpy() == pytest.approx(families["gap"], abs=1e-5)
    assert {"absorption", "statistic", "gap"} <= set(in_memory.charts)
    assert all(chart.to_dict() for chart in in_memory.charts.values())
    both = compare([out, tmp_path / "python"], tmp_path / "both")
    assert both.verdict.startswith("No reliable difference") and not both.mismatches
    assert both.differences["difference"].abs().max() < 1e-5


def test_the_page_puts_a_planted_absorber_beside_its_word(planted, months, tmp_path):
    with pytest.raises(HipaceError, match="FVU"):
        audit(planted, hook=HOOK, **months)
    report = audit(planted, tmp_path, name="Planted", hook=HOOK, allow_unfit=True, **months)
    page = (tmp_path / "report.html").read_text()
    assert report.words.set_index("word")["absorber"].dropna().to_dict() == {"June": 1}
    assert "an unfit SAE" in report.verdict and "absorption is 0.111" in report.verdict
    assert "the one family" in report.verdict and "<h1>Audit of Planted</h1>" in page
    assert re.search(r"<th>June</th>((?!</tr>).)*#1</b>", page, re.DOTALL)
    assert "absorbs June" in page and "It happened in {}" in page and "neuronpedia" not in page


def test_an_sae_without_latents_gets_no_score_rather_than_the_best(planted, months, tmp_path):
    planted.strength = torch.tensor(0.0)
    report = audit(planted, tmp_path, hook=HOOK, allow_unfit=True, **months)
    assert report.measures["absorption"] is None and report.measures["miss_rate"] == 1
    assert "no latent for the one family" in report.verdict and "100.0% of" in report.verdict


def test_words_that_are_no_family_say_nothing_of_the_sae(sae_folder, tmp_path):
    jumble = {"jumble": ["table", "anger", "river", "seven", "doctor", "tax"]}
    report = audit(sae_folder, tmp_path, families=jumble, preset="quick")
    assert "the model does not represent this family" in report.verdict


def test_the_papers_statistic_waits_until_read_and_ignores_later_training(sae_folder, capsys):
    sae = sae_lens.SAE.load_from_disk(sae_folder)
    options = {"preset": "quick", "families": "wordnet", "draws": 20}
    with torch.no_grad():
        report = audit(sae, **options)
        assert report.measures["miss_rate"] == report.score["miss_rate"]
        assert report.verdict and "evidence" not in vars(report)
        for weights in sae.parameters():
            weights.normal_()
    expected = audit(sae_folder, **options)
    for module in (json, pickle):
        copy = module.loads(module.dumps(report.measures))
        assert copy == pytest.approx(dict(expected.measures)) and "recomputed_p" in copy
    pd.testing.assert_frame_equal(report.families, expected.families)


def test_users_text_stays_text_and_what_is_special_is_marked(sae_folder, tmp_path):
    sae = sae_lens.SAE.load_from_disk(sae_folder)
    sae.cfg.metadata.neuronpedia_id = "pythia/6-res"
    mine = {
        HOSTILE[0]: [*MONTHS, HOSTILE[2], "mid-September"],
        HOSTILE[1]: MONTHS[:6],
        "odd": ["New York", "São Paulo", "007", "NA"],
        "lone": ["x"],
    }
    (tmp_path / "mine.json").write_text(json.dumps(mine))
    report = audit(sae, tmp_path / "out", families=tmp_path / "mine.json", preset="quick")
    page = (tmp_path / "out" / "report.html").read_text()
    assert "needs 10 families" in page and "a family needs at least 2 children" in str(report)
    assert HOSTILE[0] not in page and HOSTILE[2] not in page and "&lt;img src=x" in page
    assert "read at <q>September</q>" in page and "also in =HYPERLINK" in page
    assert "Shares its latent with =HYPERLINK" in page and "<mark>" in page
    assert f'"https://neuronpedia.org/pythia/6-res/{report.families["latent"][0]}"' in page
    with (tmp_path / "out" / "families.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["family"] for row in rows] == [HOSTILE[0], f"'{HOSTILE[1]}", "odd"]
    assert rows[2]["children"] == "New York, São Paulo, 007, NA"


def test_first_letters_write_saebenchs_file_which_a_later_audit_removes(sae_folder, tmp_path):
    letters = {"families": "first-letter", "max_words": 1000, "preset": "quick"}
    report = audit(sae_folder, tmp_path / "letters", **letters)
    scores = json.loads((tmp_path / "letters/saebench.json").read_text())["eval_result_metrics"]
    mean = scores["mean"]["mean_absorption_fraction_score"]
    assert report.measures["absorption"] == pytest.approx(mean) and "letters" in report.verdict
    audit(sae_folder, tmp_path / "months", families={"month": MONTHS}, preset="quick")
    with pytest.raises(HipaceError, match="share no family"):
        compare([tmp_path / "letters", tmp_path / "months"])
    audit(sae_folder, tmp_path / "letters", families={"month": MONTHS}, preset="quick")
    assert not (tmp_path / "letters/saebench.json").exists()


@pytest.mark.parametrize("name", ["families.csv", "words.csv", "summary.json", "report.html"])
def test_a_users_file_in_the_folder_is_refused_before_the_sae_is_opened(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(HipaceError, match="not written by HiPACE"):
        audit("no-such-sae", tmp_path)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"families": {"fruit": "apple"}}, "list of words"),
        ({"families": {}}, "no family"),
        ({"templates": ["no gap"]}, "no template"),
        ({"corpus": "missing.txt"}, "missing.txt"),
        ({"families": "first-letter", "templates": ["A {}"]}, "SAEBench's own prompts"),
        ({"max_words": 1000}, "for first-letter alone"),
        ({"familes": {}}, "Did you mean 'families'"),
    ],
)
def test_faulty_inputs_are_refused_before_the_sae_is_opened(options, cause):
    with pytest.raises(HipaceError, match=cause):
        audit("no-such-sae", **options)


@pytest.mark.parametrize(("model", "d_model"), [("EleutherAI/pythia-70m", 512), ("gpt2", 768)])
def test_other_models_are_audited(model, d_model, months):
    report = audit("local", model=model, layer=1, **months)
    assert report.dictionary.atoms.shape == (512, d_model)
    assert report.health.fvu < 0.7 and report.score["represented"] == 1


def test_a_jumprelu_sae_on_a_loaded_gemma_gets_bos_and_outlasts_its_training(tiny_gemma, quick):
    from transformers import AutoModelForCausalLM

    site = Site(model_info(str(tiny_gemma)), "blocks.1.hook_resid_post", bos=True)
    x = torch.tensor(samples([site], quick)[0].activations)
    metadata = SAEMetadata(model_name=str(tiny_gemma), hook_name=site.hook, prepend_bos=True)
    sae = sae_lens.JumpReLUSAE(sae_lens.JumpReLUSAEConfig(d_in=32, d_sae=2100, metadata=metadata))
    axes, threshold = torch.cat([torch.eye(32), -torch.eye(32)]), 0.5 * x.std()
    sae.W_enc.data.zero_()  # the further latents are dead, and outnumber the held-out tokens
    sae.W_enc.data[:, :64], sae.W_dec.data[:64], sae.b_dec.data = axes.T, axes, x.mean(0)
    sae.threshold.data.fill_(threshold)
    model = AutoModelForCausalLM.from_pretrained(tiny_gemma)
    report = audit(sae, model=model, preset="quick", families="wordnet", draws=20)
    model.get_input_embeddings().weight.data.zero_()
    assert np.isfinite(report.measures["token_statistic"])
    centred = x - x.mean(0)
    lost = centred[centred.abs() <= threshold].square().sum() / centred.square().sum()
    assert report.health.fvu == pytest.approx(float(lost), rel=1e-3)
    assert report.dictionary.site.bos and report.dictionary.site.model.loaded
    assert len(report.families) == 40 and np.isfinite(report.families["gap"]).all()


def test_an_audit_outlasts_its_model(tiny_gemma, months, tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_gemma)
    sae = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=32, d_sae=64))
    report = audit(sae, model=model, hook="blocks.1.hook_mlp_out", allow_unfit=True, **months)
    alive = weakref.ref(model)
    del model
    gc.collect()
    load_tokenizer.cache_clear()
    assert alive() is None and report.save(tmp_path).exists()


def test_too_many_prompts_are_refused_before_the_sae_is_trained_or_run(monkeypatch):
    monkeypatch.setattr("hipace_utils.memory.free_memory", lambda: 10**8)
    families = {f"family {f}": [f"word {f} {w}" for w in range(20)] for f in range(100)}
    templates = [f"Text {n} says {{}}" for n in range(32)]
    unfit = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=768, d_sae=8))
    for sae in ("local", "eleuther", unfit):
        with pytest.raises(HipaceError, match=r"67,200 prompts take 0\.2 GB"):
            audit(sae, hook=HOOK, families=families, templates=templates)


FIRST_AUDIT = """
import logging, os, random, sys, warnings
import nltk, numpy, torch, transformers, hipace_utils

def state():
    seeds = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    logs = transformers.logging.get_verbosity(), logging.root.level, logging.root.handlers[:]
    bars = transformers.logging.is_progress_bar_enabled()
    return dict(os.environ), warnings.filters[:], nltk.data.path[:], logs, bars, seeds

before = state()
options = {"model": sys.argv[1], "preset": "quick", "families": "wordnet", "draws": 19}
hipace_utils.audit("local", **options).save(sys.argv[2])
for was, now in zip(before, state()):
    assert was == now, [part for part in now if part not in was]
"""


def test_the_first_audit_leaves_its_process_as_it_was(tiny_gemma, tmp_path):
    command = [sys.executable, "-c", FIRST_AUDIT, tiny_gemma, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
