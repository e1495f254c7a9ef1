import csv
import json

import numpy as np
import pandas as pd
import pytest
import sae_lens
import torch
from sae_lens.saes.sae import SAEMetadata

import hipace_utils
from hipace_utils.errors import HipaceError
from hipace_utils.model.info import Site, model_info
from hipace_utils.model.corpus import samples

HOSTILE = ['</script><script>alert("x")</script>', "=HYPERLINK(A1)", "<img src=x onerror=alert(1)>"]


@pytest.fixture(scope="module")
def sae_folder(quick_saes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saes") / "six"
    quick_saes[6].save(folder)
    return folder


def test_the_command_writes_the_three_files_and_python_gives_the_same_table(
    hipace, sae_folder, tmp_path
):
    status, said, _ = hipace(
        "audit", sae_folder, "--out", tmp_path, "--preset", "quick", "--draws", 50
    )
    summary = json.loads((tmp_path / "summary.json").read_text())
    table = pd.read_csv(tmp_path / "families.csv")
    assert status == 0 and said.startswith(summary["verdict"])
    assert summary["verdict"] in (tmp_path / "report.html").read_text()
    assert {"family", "size", "alpha", "lambda_c", "parent_cos", "child_cos", "gap"} <= set(table)
    assert {"auc", "word_auc", "token_statistic", "recomputed_p"} <= set(summary["measures"])

    in_memory = hipace_utils.audit(
        sae_lens.SAE.load_from_disk(sae_folder), preset="quick", draws=50
    )
    assert in_memory.families["gap"].to_numpy() == pytest.approx(table["gap"], abs=1e-5)
    assert in_memory.measures == pytest.approx(summary["measures"])
    assert set(in_memory.charts) == {"auc", "statistic", "nulls", "gap"}


def test_a_few_own_families_get_their_table_and_users_text_stays_text(sae_folder, tmp_path):
    mine = {
        HOSTILE[0]: [*HOSTILE[1:], "null"],
        HOSTILE[1]: ["New York", "São Paulo", "007", "NA"],
        "lone": ["x"],
    }
    (tmp_path / "mine.json").write_text(json.dumps(mine))
    result = hipace_utils.audit(
        sae_folder, tmp_path / "out", families=tmp_path / "mine.json", preset="quick"
    )
    page = (tmp_path / "out" / "report.html").read_text()
    assert result.verdict == "Too few families to test."
    assert "needs 10 families" in page and "a family needs at least 2 children" in page
    assert HOSTILE[0] not in page and HOSTILE[2] not in page and "&lt;img src=x" in page
    with (tmp_path / "out" / "families.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["family"] for row in rows] == [HOSTILE[0], f"'{HOSTILE[1]}"]
    assert rows[1]["children"] == "New York, São Paulo, 007, NA"


def test_the_users_own_families_file_is_never_overwritten(sae_folder, tmp_path):
    (tmp_path / "families.csv").write_text("parent,child\nfruit,apple\nfruit,pear\n")
    with pytest.raises(HipaceError, match="would overwrite your families file"):
        hipace_utils.audit(sae_folder, tmp_path, families=tmp_path / "families.csv")


@pytest.mark.parametrize(("model", "d_model"), [("EleutherAI/pythia-70m", 512), ("gpt2", 768)])
def test_other_models_are_audited(model, d_model, tmp_path):
    mine = {
        "fruit": ["apple", "pear", "passion fruit", "plum"],
        "city": ["Paris", "Rome", "Oslo", "Lima"],
    }
    (tmp_path / "mine.json").write_text(json.dumps(mine))
    result = hipace_utils.audit(
        "local", model=model, layer=1, preset="quick", families=tmp_path / "mine.json"
    )
    assert result.dictionary.atoms.shape == (512, d_model)
    assert result.health.fvu < 0.7
    assert result.families["auc"].min() > 0.5


def test_a_jumprelu_sae_on_gemma_gets_bos_and_wordnet_families_for_its_tokenizer(tiny_gemma, quick):
    site = Site(model_info(str(tiny_gemma)), "blocks.1.hook_resid_post", bos=True)
    x = torch.tensor(samples([site], quick)[0].load())
    metadata = SAEMetadata(model_name=str(tiny_gemma), hook_name=site.hook, prepend_bos=True)
    sae = sae_lens.JumpReLUSAE(sae_lens.JumpReLUSAEConfig(d_in=32, d_sae=64, metadata=metadata))
    axes, threshold = torch.cat([torch.eye(32), -torch.eye(32)]), 0.5 * x.std()
    sae.W_enc.data, sae.W_dec.data, sae.b_dec.data = axes.T.contiguous(), axes, x.mean(0)
    sae.threshold.data.fill_(threshold)
    result = hipace_utils.audit(sae, preset="quick", draws=20)
    centred = x - x.mean(0)
    lost = centred[centred.abs() <= threshold].square().sum() / centred.square().sum()
    assert result.health.fvu == pytest.approx(float(lost), rel=1e-3)
    assert result.dictionary.site == site
    assert len(result.families) == 40 and np.isfinite(result.families["gap"]).all()
