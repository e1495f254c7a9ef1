"""Comparisons of audits whose truth is planted. Real audits are compared in test_audit.py."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from hipace_utils import HipaceError, compare
from hipace_utils.auditing.comparison import SWEEP_FILES, Comparison, Entry, difference, paired
from hipace_utils.outputs import Outputs

# Families differ far more than SAEs do, so only a paired test can tell the SAEs apart.
BASE = np.random.default_rng(0).uniform(0.1, 0.6, 40)


def table(shift=0.0, seed=0, latents=40):
    absorption = BASE + shift + np.random.default_rng(seed).normal(0, 0.02, 40)
    has = np.arange(40) < latents
    return pd.DataFrame(
        {
            "family": ["NA", "007", *(f"f{n}" for n in range(38))],
            "status": np.where(has, "latent", "no latent"),
            "absorption": np.where(has, absorption, np.nan),
            "full_absorption": np.where(has, absorption / 2, np.nan),
            "miss_rate": np.where(has, 0.0, 1.0),
        }
    )


def written(folder, families, fvu=0.2, preset="full", omitted=(), **provenance):
    folder.mkdir(parents=True)
    families.to_csv(folder / "families.csv", index=False)
    means = json.loads(families.mean(numeric_only=True).to_json())
    counts = {"families": len(families), "represented": len(families)}
    counts["with_latent"] = int(families["absorption"].count())
    summary = {
        "format": 2,
        "verdict": "",
        "dictionary": {"model": "m", "hook": "h"},
        "measures": {**means, **counts, "fvu": fvu, "l0": 32.0},
        "omitted": omitted,
        "parameters": {"preset": preset},
        "provenance": {"families_hash": "0", "templates_hash": "0", **provenance},
    }
    (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def test_one_seed_a_side_gives_the_paired_t_interval_over_families_that_both_score():
    a, b = table(0.03, seed=1), table(seed=2, latents=30)
    expected = stats.ttest_rel(a["absorption"][:30], b["absorption"][:30]).confidence_interval()
    found = difference(a, b.sample(frac=1, random_state=0))
    assert found.n == 30 and found.interval == pytest.approx(tuple(expected))
    assert difference(a, b, "coverage").value == pytest.approx(0.25)


def test_seeds_of_one_recipe_are_rarely_called_different_though_single_seeds_often_are():
    shifts = np.random.default_rng(0).normal(0, 0.02, (30, 3))
    seeds = [[table(x, seed=3 * n + k) for k, x in enumerate(row)] for n, row in enumerate(shifts)]
    pooled = paired({str(n): pd.concat(tables) for n, tables in enumerate(seeds)}, "absorption")
    single = paired({str(n): tables[0] for n, tables in enumerate(seeds)}, "absorption")
    assert (pooled["low"] * pooled["high"] > 0).mean() < 0.08
    assert (single["low"] * single["high"] > 0).mean() > 0.5
    raised = pd.concat(table(0.1 + x, seed=k) for k, x in enumerate(shifts[0]))
    assert difference(raised, pd.concat(seeds[1])).low > 0


def test_p_has_holms_correction():
    sides = {name: table(0.008 * n, seed=n) for n, name in enumerate("abc")}
    found = paired(sides, "absorption").query("a < b").sort_values("p", kind="stable")
    raw = sorted(
        stats.ttest_rel(sides[a]["absorption"], sides[b]["absorption"]).pvalue
        for a, b in zip(found["a"], found["b"], strict=True)
    )
    assert list(found["p"]) == pytest.approx(np.maximum.accumulate(np.multiply(raw, [3, 2, 1])))


def test_the_sentence_names_the_sae_that_absorbs_less_and_the_files_agree(tmp_path):
    folders = [written(tmp_path / "<b>", table(0.03, 1)), written(tmp_path / "low", table(0, 2))]
    result = compare(folders, tmp_path / "out")
    row = pd.read_csv(tmp_path / "out" / "differences.csv").iloc[0]
    assert list(row[["a", "b", "measure", "families"]]) == ["<b>", "low", "absorption", 40]
    assert row["low"] < 0.03 < row["high"]
    assert f"“low” absorbs reliably less than “<b>”, by {row['difference']:.3f}" in result.verdict
    assert "one seed a side" in result.explanation and not result.notices
    page = (tmp_path / "out" / "comparison.html").read_text()
    assert "“&lt;b&gt;”" in page and 'href="./../low/report.html"' in page


@pytest.mark.parametrize("rows", [40, 1])
def test_equal_audits_and_single_families_show_no_difference(tmp_path, rows):
    twin = table(0.0 if rows > 1 else 0.2)[:rows]
    folders = [written(tmp_path / "a/out", table()[:rows]), written(tmp_path / "b/out", twin)]
    result = compare(folders, tmp_path / "out")
    assert result.verdict.startswith("No reliable difference") and "nan" not in str(result)
    assert set(result.differences["a"]) == {"a/out"}


@pytest.mark.parametrize(("latents", "fvu"), [(0, 0.2), (5, 0.2), (40, 0.9)])
def test_an_sae_that_is_unfit_or_lacks_latents_never_absorbs_least(tmp_path, latents, fvu):
    broken = written(tmp_path / "broken", table(-0.1, latents=latents), fvu)
    sound = [written(tmp_path / name, table(0.05 * n, n)) for n, name in enumerate("ab")]
    result = compare([broken, *sound], tmp_path / "out")
    assert result.verdict.startswith("“a” absorbs reliably less than “b”")
    assert "“broken” is not ranked" in result.explanation
    assert "cannot be compared" in compare([broken, sound[0]], tmp_path / "out").verdict


def test_less_absorption_with_fewer_latents_is_not_called_better(tmp_path):
    thin = written(tmp_path / "thin", table(-0.05, latents=28))
    result = compare([written(tmp_path / "full", table(seed=1)), thin])
    assert result.verdict.startswith("“thin” absorbs")
    assert "reliably fewer families than for full" in result.explanation


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"templates_hash": "1"}, "differ in their templates (a; against b)"),
        ({"families_hash": "1"}, "differ in their families"),
        ({"corpus_hash": "1"}, "differ in their corpus"),
        ({"preset": "quick"}, "Quick runs, not for quoting: b."),
        ({"omitted": [{"item": "x", "reason": "y"}]}, "left out"),
    ],
)
def test_what_makes_a_comparison_unsafe_is_said_above_the_verdict(tmp_path, change, said):
    a = written(tmp_path / "a", table(), corpus_hash="0")
    result = compare(
        [a, written(tmp_path / "b", table(), **{"corpus_hash": "0", **change})], tmp_path / "out"
    )
    page = (tmp_path / "out" / "comparison.html").read_text()
    assert said in str(result) and page.index(said) < page.index(result.verdict)


def test_a_sweep_pools_seeds_shows_failures_and_opens_again(tmp_path):
    entries = [
        Entry(f"k {k}, seed {seed}", f"k {k}", written(tmp_path / f"{k}-{seed}", table(shift, n)))
        for n, (k, shift, seed) in enumerate(
            (k, shift, seed) for k, shift in [(8, 0.1), (16, 0.05), (32, 0)] for seed in range(3)
        )
    ]
    result = Comparison.of([*entries, Entry("k 0", "k 0", tmp_path, "k must be positive")])
    result.save_sweep(Outputs(tmp_path / "out", SWEEP_FILES), "A sweep", "")
    assert result.verdict.startswith("“k 32” absorbs least, and reliably less than each of the 2")
    assert result.notices == ["“k 0” failed: k must be positive"]
    assert "between seeds" in result.explanation and len(result.differences) == 3 * 4
    assert str(compare([tmp_path / "out"], tmp_path / "again")) == str(result)


def test_a_folder_of_audits_is_pooled_as_seeds(tmp_path):
    for n in range(4):
        written(tmp_path / "ab"[n // 2] / str(n), table(0.1 * (n // 2), n))
    result = compare([tmp_path / "a", tmp_path / "b"])
    assert result.settings["seeds"].to_dict() == {"a": 2, "b": 2}


def test_audits_and_sweeps_of_format_1_open_and_say_that_they_have_no_score(tmp_path):
    old = Path(__file__).parent / "format1"
    held = json.loads((old / "audit/summary.json").read_text())["measures"]["hole_rate"]
    swept = pd.read_csv(old / "sweep/table.csv")["auc"][0]
    for others in ([], [written(tmp_path / "new", table())]):
        result = compare([old / "audit", old / "sweep", *others], tmp_path / "out")
        page = (tmp_path / "out" / "comparison.html").read_text()
        assert "format 1 has none (audit again to get one): audit, sweep: budget 12" in page
        assert f"{held:.3f}" in page and f"{swept:.3f}" in page and result.differences.empty


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("summary.json", "", "no audit's summary"),
        ("summary.json", '{"format": 3}', "no audit's summary"),
        ("families.csv", "parent,child\nfruit,pear\n", "damaged"),
        ("families.csv", table()[:9].to_csv(), "does not have the families"),
        ("families.csv", table().assign(absorption="x").to_csv(), "damaged"),
        ("families.csv", table().assign(family=range(100, 140)).to_csv(), "share no family"),
    ],
    ids=range(6),
)
def test_audits_that_cannot_be_compared_are_refused_with_the_cause(tmp_path, file, text, cause):
    a, b = (written(tmp_path / name, table()) for name in "ab")
    (b / file).write_text(text)
    with pytest.raises(HipaceError, match=cause):
        compare([a, b], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_missing_and_repeated_folders_are_refused(tmp_path):
    a = written(tmp_path / "a", table())
    with pytest.raises(HipaceError, match="not a finished audit"):
        compare([a, tmp_path / "b"])
    with pytest.raises(HipaceError, match="each once"):
        compare([a, a])
