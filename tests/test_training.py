from contextlib import closing
from itertools import islice

import numpy as np
import pytest
import torch
from sae_lens import SAE

from hipace_utils.saes import scratch
from hipace_utils.saes.recipe import Recipe
from hipace_utils.saes.training import ScratchActivations
from hipace_utils.saes.training import train
from hipace_utils.saes.locating import health
from hipace_utils.model.corpus import samples


def test_each_pass_over_the_scratch_file_has_every_row_once(monkeypatch):
    monkeypatch.setattr(scratch, "_BUFFER_BYTES", 2048)
    rows = torch.cartesian_prod(torch.arange(30.0), torch.arange(40.0))
    with closing(ScratchActivations(2)) as data:
        for part in rows.split(500):
            data.append(part)
        seen = torch.cat(list(islice(data.batches(100, np.random.default_rng(0)), 24))).float()
    assert not torch.equal(seen[:1200], rows)
    assert all(torch.equal(one_pass.unique(dim=0), rows) for one_pass in seen.split(1200))


@pytest.fixture(scope="module")
def planted():
    """Pairs of 24 known atoms, under a large offset and one dominant axis."""
    torch.manual_seed(0)
    atoms = torch.nn.functional.normalize(torch.randn(24, 48))
    active = torch.rand(8000, 24).topk(2).indices
    x = (atoms[active] * (1 + torch.rand(8000, 2, 1))).sum(1) + 3
    with closing(ScratchActivations(48)) as data:
        data.append(x)
        yield atoms, x, data


@pytest.mark.parametrize("architecture", ["topk", "matryoshka", "archetypal"])
def test_training_recovers_planted_atoms_in_raw_coordinates(planted, architecture):
    atoms, x, data = planted
    recipe = Recipe(architecture=architecture, width=64, budget=2, passes=30)
    sae = train(data, recipe, torch.device("cpu"), "test")
    with torch.no_grad():
        assert (sae(x) - x).square().sum() / (x - x.mean(0)).square().sum() < 0.2
        assert (atoms @ torch.nn.functional.normalize(sae.W_dec).T).amax(1).median() > 0.9


def test_the_seed_fixes_the_dictionary(planted):
    first, again, other = (
        train(planted[2], Recipe(width=32, budget=2, seed=seed), torch.device("cpu"), "test").W_dec
        for seed in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_saelens_loads_a_local_dictionary_and_encodes_as_we_do(quick_saes, quick, tmp_path):
    ours = quick_saes[11]
    ours.save(tmp_path)
    theirs = SAE.load_from_disk(tmp_path)
    x = samples([ours.site], quick)[0].load()
    with torch.no_grad():
        expected = (theirs.encode(torch.tensor(x)) * theirs.W_dec.norm(dim=1)).numpy()
        fvu = float((theirs(torch.tensor(x)) - torch.tensor(x)).square().sum()) / (
            x.var(0).sum() * len(x)
        )
    assert np.isclose(ours.encode(x).toarray(), expected, atol=1e-2).all(1).mean() > 0.995
    assert health(ours, quick).fvu == pytest.approx(fvu, rel=1e-3)
    assert health(ours, quick).l0 == pytest.approx(32, abs=0.1)
    assert (theirs.cfg.metadata.hook_name, theirs.cfg.metadata.prepend_bos) == (
        ours.site.hook,
        False,
    )


def test_the_train_command_uses_a_text_file_and_never_overwrites_unasked(
    hipace, tiny_gemma, tmp_path
):
    (tmp_path / "text.txt").write_text(
        "".join(f"Item {n} costs {n * n} pounds.\n" for n in range(900))
    )
    hooks = ["blocks.0.hook_mlp_out", "blocks.1.hook_resid_post"]
    command = [
        "train",
        "--out",
        tmp_path / "out",
        "--model",
        tiny_gemma,
        "--corpus",
        tmp_path / "text.txt",
    ]
    command += [
        "--hook",
        hooks[0],
        "--hook",
        hooks[1],
        "--width",
        64,
        "--budget",
        8,
        "--tokens",
        4000,
    ]
    assert hipace(*command)[0] == 0
    weights = tmp_path / "out" / hooks[0] / "sae_weights.safetensors"
    before = weights.read_bytes()
    assert [SAE.load_from_disk(tmp_path / "out" / hook).cfg.k for hook in hooks] == [8, 8]
    status, _, said = hipace(*command, "--seed", 1)
    assert status == 1 and "--overwrite" in said and weights.read_bytes() == before
    assert hipace(*command, "--seed", 1, "--overwrite")[0] == 0
    assert weights.read_bytes() != before


def test_the_train_command_reads_a_data_set(hipace, tiny_gemma, tmp_path):
    (tmp_path / "set").mkdir()
    rows = "".join(f'{{"text": "Row {n} of the data set."}}\n' for n in range(900))
    (tmp_path / "set" / "train.jsonl").write_text(rows)
    command = [
        "train",
        "--out",
        tmp_path / "out",
        "--model",
        tiny_gemma,
        "--corpus",
        tmp_path / "set",
    ]
    assert hipace(*command, "--width", 64, "--tokens", 2000)[0] == 0
    assert (
        SAE.load_from_disk(tmp_path / "out" / "blocks.1.hook_resid_post").cfg.metadata.dataset_path
        == "set"
    )
