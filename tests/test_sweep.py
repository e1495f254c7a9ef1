import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from safetensors.torch import load, save_file

from hipace_utils import sources
from hipace_utils.auditing.grid import read_grid
from hipace_utils.builtin import wordnet_families
from hipace_utils.errors import HipaceError
from hipace_utils.model.info import paper_model
from tools import maintenance


@pytest.fixture(scope="module")
def grid(tmp_path_factory, tiny_gemma):
    folder = tmp_path_factory.mktemp("sweep")
    families = {f.parent: f.children for f in wordnet_families(paper_model())[:12]}
    (folder / "mine.json").write_text(json.dumps(families))
    (folder / "text.txt").write_text(
        "".join(f"Item {n} costs {n * n} pounds.\n" for n in range(900))
    )
    content = {
        "title": "<b>Tiny</b>",
        "train": {
            "model": str(tiny_gemma),
            "corpus": "text.txt",
            "width": 64,
            "budget": [12, 24],
            "seed": [0, 1],
            "tokens": 4000,
        },
        "load": ["no-such-folder"],
        "audit": {"families": "mine.json", "corpus": "text.txt", "draws": 20},
    }
    (folder / "grid.yaml").write_text(yaml.safe_dump(content))
    return folder / "grid.yaml"


def test_a_failed_cell_loses_no_other_and_a_rerun_does_only_what_is_unfinished(hipace, grid):
    out = grid.parent / "local"
    status, _, said = hipace("sweep", grid, "--out", out)
    table = pd.read_csv(out / "table.csv")
    assert said.count("Loading ") <= 1
    assert status == 1 and "1 of 5 cells failed" in said
    assert table["fvu"].notna().tolist() == [True] * 4 + [False]
    assert "no such folder" in table["error"][4]
    assert "&lt;b&gt;Tiny" in (out / "comparison.html").read_text()

    assert table["setting"][:4].tolist() == ["budget 12"] * 2 + ["budget 24"] * 2
    assert (out / "differences.csv").exists()
    assert any("budget 12, seed 1" in page.read_text() for page in out.glob("cells/*/report.html"))

    first, second, *others = sorted(out.glob("cells/*/summary.json"))
    first.write_text("")
    (second.parent / "dictionary" / "cfg.json").unlink()
    stamps = [file.stat().st_mtime_ns for file in others]
    assert "2 are finished already" in hipace("sweep", grid, "--out", out)[2]
    assert [file.stat().st_mtime_ns for file in others] == stamps
    pd.testing.assert_frame_equal(pd.read_csv(out / "table.csv"), table)


def test_two_workers_with_one_killed_midway_give_the_local_table(hipace, grid, tmp_path):
    from distributed import Client

    hipace("sweep", grid, "--out", grid.parent / "local")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address, dask = f"tcp://127.0.0.1:{port}", Path(sys.executable).with_name("dask")
    environment = os.environ | {
        "HIPACE_CACHE": str(tmp_path / "workers-cache"),
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
        "OMP_WAIT_POLICY": "PASSIVE",
    }
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = ["worker", address, "--nthreads", "1", "--no-nanny", *local, "--name"]
    commands = [["scheduler", "--port", str(port), *local], [*worker, "doomed"], [*worker, "other"]]
    processes = [
        subprocess.Popen([dask, *c], env=environment, cwd=tmp_path, stderr=subprocess.DEVNULL)
        for c in commands
    ]

    def kill_when_busy(client):
        for _ in range(600):
            if len([tasks for tasks in client.processing().values() if tasks]) == 2:
                time.sleep(2)
                return processes[1].kill()
            time.sleep(0.1)

    try:
        with Client(address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
            killer = threading.Thread(target=kill_when_busy, args=[client])
            killer.start()
            hipace("sweep", grid, "--out", tmp_path / "cluster", "--scheduler", address)
            killer.join()
        assert processes[1].poll() is not None
    finally:
        for process in processes:
            process.kill()
            process.wait()
    tables = (
        pd.read_csv(out / "table.csv") for out in (tmp_path / "cluster", grid.parent / "local")
    )
    pd.testing.assert_frame_equal(*tables)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("trian: {}", "Did you mean 'train'"),
        ("train: {widht: 64}", "Did you mean 'width'"),
        ("train: {width: [64, wide]}", "Bad value 'wide' for width"),
        ("train: {width: []}", "width is empty"),
        ("train: {width: 16}", "cannot exceed the width"),
        ("train: {hook: blocks.6.hook_typo}", "Unsupported hook"),
        (f"train: {{seed: {list(range(1001))}}}", "limit of 1,000"),
        ('load: "a\\0b"', "has a NUL"),
        ('train: {corpus: "a\\0b"}', "has a NUL"),
        ("title: Nothing", "0 cells"),
        ("train: {width: 64}\ntrain: {width: 128}", "gives train twice"),
        ("train: {width: 64, width: 128}", "gives width twice"),
        ("train: {width: }", "Bad value None for width"),
        ("train: {tokens: 1.2345e3}", "Bad value"),
        ("train: {seed: 2024-13-45}", "Bad value '2024-13-45' for seed"),
        ("train: " + "[" * 1000 + "]" * 1000, "levels|nesting depth"),
        (
            "load: [&a0 [x]" + "".join(f", &a{n + 1} [*a{n}, *a{n}]" for n in range(60)) + "]",
            "alias",
        ),
    ],
    ids=lambda value: value[:24],
)
def test_a_faulty_grid_is_refused_before_any_work(tmp_path, text, cause):
    (tmp_path / "grid.yaml").write_text(text)
    with pytest.raises(HipaceError, match=cause):
        read_grid(tmp_path / "grid.yaml", {})


def cells(folder, text):
    (folder / "grid.yaml").write_text(text)
    return read_grid(folder / "grid.yaml", {})[1]


def test_a_grid_means_what_it_says(tmp_path):
    for name in ("model/config.json", "first.txt", "second.txt", "wordnet/other"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    text = """
        title: 2024-13-45
        notes:
        train: [&base {model: model, tokens: 1e6}, {<<: *base, tokens: 2e6, corpus: first.txt}]
        audit: {corpus: second.txt, families: wordnet}
    """
    first, second = cells(tmp_path, text)
    assert (first.recipe.tokens, second.recipe.tokens) == (10**6, 2 * 10**6)
    assert first.settings.model == second.settings.model == str(tmp_path / "model")
    assert first.settings.corpus == second.settings.corpus == str(tmp_path / "second.txt")
    assert first.settings.train_corpus is None and first.settings.families == "wordnet"
    assert second.settings.train_corpus == str(tmp_path / "first.txt")


def test_cells_are_named_by_what_tells_them_apart_and_seeds_are_pooled(tmp_path):
    text = """
        train: [{width: [64, 128], passes: 1, seed: 0}, {width: 64, passes: 1, seed: [0, 1]}]
        load: [alone, {sae: [a, b], setting: both}]
    """
    assert {cell.name: cell.setting for cell in cells(tmp_path, text)} == {
        "width 64, seed 0": "width 64",
        "width 128, seed 0": "width 128",
        "width 64, seed 1": "width 64",
        "alone": "alone",
        "a": "both",
        "b": "both",
    }


def test_a_cell_follows_its_files_and_its_model_and_retrains_only_for_the_model(
    hipace, grid, tiny_gemma, tmp_path, monkeypatch
):
    def swept():
        status, _, said = hipace("sweep", "grids/grid.yaml", "--out", "out")
        assert status == 0, said
        trained = len(list(Path(os.environ["HIPACE_CACHE"]).glob("dictionaries/*/")))
        return pd.read_csv("out/table.csv").iloc[0], trained

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HIPACE_CACHE", str(tmp_path / "cache"))
    shutil.copytree(tiny_gemma, "grids/model")
    train = {"model": "model", "width": 64, "tokens": 4000, "corpus": str(grid.parent / "text.txt")}
    audit = {"families": "mine.yaml", "corpus": train["corpus"], "draws": 20}
    Path("grids/grid.yaml").write_text(yaml.safe_dump({"train": train, "audit": audit}))
    Path("mine.yaml").write_text("fruit: [apple, pear]")
    first, _ = swept()
    Path("mine.yaml").write_text("fruit: [apple, pear]\ntree: [oak, ash]")
    second, trained = swept()
    assert (first["families"], second["families"], trained) == (1, 2, 1)
    weights = load(Path("grids/model/model.safetensors").read_bytes())
    weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"].roll(1, 0)
    save_file(weights, "grids/model/model.safetensors", {"format": "pt"})
    third, trained = swept()
    assert trained == 2 and third["fvu"] != second["fvu"]


def test_a_users_table_stops_the_sweep_before_any_cell(hipace, grid, tmp_path):
    (tmp_path / "families.csv").write_text("mine")
    status, _, said = hipace("sweep", grid, "--out", tmp_path)
    assert status == 1 and "families.csv was not written by HiPACE" in said
    assert [file.name for file in tmp_path.iterdir()] == ["families.csv"]


def test_a_sweep_and_an_audit_of_the_first_release_can_be_rerun_into(hipace, grid, tmp_path):
    shutil.copytree(Path(__file__).with_name("format1"), tmp_path, dirs_exist_ok=True)
    assert "1 of 5 cells failed" in hipace("sweep", grid, "--out", tmp_path / "sweep")[2]
    assert "absorption" in pd.read_csv(tmp_path / "sweep" / "table.csv")
    sae = next(tmp_path.glob("sweep/cells/*/dictionary"))
    own = ["--families", grid.with_name("mine.json"), "--corpus", grid.with_name("text.txt")]
    switches = ["--allow-unfit", "--prepend-bos", "false", "--draws", 20]
    assert hipace("audit", sae, "--out", tmp_path / "audit", *own, *switches)[0] == 0
    assert json.loads((tmp_path / "audit" / "summary.json").read_text())["format"] == 2


def test_a_studys_script_runs_first_and_its_grid_finds_what_it_wrote(grid, tmp_path, monkeypatch):
    studies = shutil.copytree(grid.parent, tmp_path / "studies", ignore=lambda *_: ["local"])
    content = yaml.safe_load(grid.read_text())
    content["train"] |= {"budget": 12, "seed": 0}
    content["audit"]["families"] = "made.yaml"
    (studies / "one.yaml").write_text(yaml.safe_dump({**content, "load": None}))
    (studies / "one.py").write_text(
        "import sys, pathlib\npathlib.Path(sys.argv[1], 'made.yaml').write_text('tree: [oak, ash]')"
    )
    monkeypatch.setattr(sources, "BOOK", tmp_path)
    maintenance.studies(tmp_path / "build", "one")
    assert pd.read_csv(studies / "one-families.csv")["family"].tolist() == ["tree"]
    assert not (studies / "grid-table.csv").exists()


def test_a_cell_with_no_room_for_its_words_is_refused_before_it_trains(
    hipace, grid, tmp_path, monkeypatch
):
    content = yaml.safe_load(grid.read_bytes())
    content["train"] |= {"budget": 7, "seed": 0}
    (crowded := grid.with_name("crowded.yaml")).write_text(yaml.safe_dump(content))
    monkeypatch.setattr("hipace_utils.memory.free_memory", lambda: 1000)
    monkeypatch.setenv("HIPACE_CACHE", str(tmp_path / "cache"))
    assert hipace("sweep", crowded, "--out", tmp_path / "out")[0] == 1
    assert "Use fewer words" in pd.read_csv(tmp_path / "out" / "table.csv")["error"][0]
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
