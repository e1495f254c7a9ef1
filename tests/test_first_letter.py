"""`make bench` checks these against sae-bench itself, which needs an environment of its own."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

from hipace_utils.auditing import first_letter
from hipace_utils.auditing.page import pictures
from hipace_utils.families.family import Family
from hipace_utils.metrics.absorption_tables import tabulate
from hipace_utils.stats import unit


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_the_probes_are_those_of_autograd_on_the_stated_loss(form):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((300, 12)).clip(0).astype("f4")
    labels = x[:, :3].argmax(1)[:, None] == np.arange(3)
    weights, bias = first_letter._probes(form(x), labels, np.random.default_rng(1), 300, 1e-4, 0.01)

    start = np.random.default_rng(1).uniform(-1, 1, (13, 3)) / 12**0.5
    w, y = (
        torch.tensor(start, dtype=torch.float32, requires_grad=True),
        torch.tensor(labels).float(),
    )
    adam = torch.optim.Adam([w], 1e-2, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.ExponentialLR(adam, 1e-3 ** (1 / 50))
    loss = torch.nn.BCEWithLogitsLoss(pos_weight=(1 - y).sum(0) / y.sum(0))
    for _ in range(50):
        adam.zero_grad()
        (loss(torch.tensor(x) @ w[:-1] + w[-1], y) + 0.01 * w[:-1].abs().sum(0).mean()).backward()
        adam.step()
        schedule.step()
    np.testing.assert_allclose(np.vstack([weights, bias]), w.detach(), atol=1e-4)


def test_a_split_feature_is_found_and_a_useless_latent_is_not():
    truth = np.arange(400) % 4 < 2
    codes = np.column_stack([np.arange(400) % 4 == 0, np.arange(400) % 4 == 1, np.ones(400)])
    found = first_letter._split_feature(sparse.csc_array(codes), truth, 300, np.array([2, 3, 1]))
    assert found.tolist() == [1, 0]


def test_words_are_carried_absorbed_whole_or_in_part_or_missed():
    atoms = unit(np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1], [0.05, 1, 0]]))
    codes = np.array([[4, 0, 0, 0], [0, 5, 0, 0], [1, 4, 0, 0], [0, 1.5, 1.5, 0], [0, 0, 0, 40]])
    codes = sparse.csr_array(np.vstack([codes, np.zeros(4)]))
    x = np.tile([4.0, 0, 0], (6, 1))
    found = first_letter.judge_letter(Family("a", (), ""), x, codes, atoms, 7 * x[0], np.array([0]))
    assert found.carried[0].tolist() == [1, 0, 1, 0, 0, 0]
    assert found.absorbed[0].tolist() == [0, 1, 0, 0, 1, 0]
    assert found.fraction[0] == pytest.approx([0, 1, 8**0.5 / (1 + 8**0.5), 1, 0, 0])


def test_a_letter_on_whose_words_nothing_fires_still_has_its_picture():
    family, silent, x = Family("z", ("zoo",), ""), sparse.csr_array((1, 2)), np.ones((1, 2))
    judged = first_letter.judge_letter(family, x, silent, np.eye(2), x[0], np.array([1]))
    found = tabulate([family], iter([judged]), 0)
    (picture,) = pictures(found.families, found.words, found.firing)
    assert (picture.latents, picture.shares, picture.words[0]["missed"]) == ({1: "main"}, {}, 1)


def test_the_command_writes_saebenchs_file_with_the_tables_scores(hipace, quick_saes, tmp_path):
    options = ["--families", "first-letter", "--preset", "quick"]
    quick_saes[3].save(tmp_path / "sae")
    status, said, error = hipace("audit", tmp_path / "sae", "--out", tmp_path, *options)
    assert status == 0, error
    result = json.loads((tmp_path / "saebench.json").read_text())
    means, details = result["eval_result_metrics"]["mean"], result["eval_result_details"]
    words = pd.read_csv(tmp_path / "words.csv", keep_default_na=False, na_values=[""])
    assert len(words) == 800
    assert (words["word"].str.strip().str[0].str.lower() == words["family"]).all()
    letters = words.dropna(subset="absorption").groupby("family")
    assert [row["first_letter"] for row in details] == list(letters.groups)
    fraction, full = means["mean_absorption_fraction_score"], means["mean_full_absorption_score"]
    assert fraction == pytest.approx(letters["absorption"].mean().mean(), abs=1e-5)
    assert full == pytest.approx(letters["absorbed"].mean().mean()) and f"{fraction:.3f}" in said
