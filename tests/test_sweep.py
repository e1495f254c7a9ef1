import json
import os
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

from hipace_utils.auditing.grid import read_grid
from hipace_utils.errors import HipaceError
from hipace_utils.builtin import locked_families


@pytest.fixture(scope="module")
def grid(tmp_path_factory, tiny_gemma):
    folder = tmp_path_factory.mktemp("sweep")
    families = {f.parent: f.children for f in locked_families("noun_families")[:12]}
    (folder / "mine.json").write_text(json.dumps(families))
    (folder / "text.txt").write_text(
        "".join(f"Item {n} costs {n * n} pounds.\n" for n in range(900))
    )
    content = {
        "title": "<b>Tiny</b>",
        "train": {"model": str(tiny_gemma), "width": [64, 128], "budget": [12, 24], "tokens": 4000},
        "load": ["no-such-folder"],
        "audit": {"families": "mine.json", "corpus": "text.txt", "draws": 20},
    }
    (folder / "grid.yaml").write_text(yaml.safe_dump(content))
    return folder / "grid.yaml"


def test_a_failed_cell_loses_no_other_and_a_rerun_does_only_what_is_unfinished(hipace, grid):
    out = grid.parent / "local"
    status, _, said = hipace("sweep", grid, "--out", out)
    table = pd.read_csv(out / "table.csv")
    assert status == 1 and "1 of 5 cells failed" in said
    assert table["fvu"].notna().tolist() == [True] * 4 + [False]
    assert "no such folder" in table["error"][4]
    assert "&lt;b&gt;Tiny" in (out / "comparison.html").read_text()

    first, *others = sorted(out.glob("cells/*/summary.json"))
    first.unlink()
    stamps = [file.stat().st_mtime_ns for file in others]
    assert "3 are finished already" in hipace("sweep", grid, "--out", out)[2]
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
        ("train: {hook: layers.6}", "Unsupported hook"),
        (f"train: {{seed: {list(range(1001))}}}", "limit of 1,000"),
        ("title: Nothing", "0 cells"),
    ],
    ids=lambda value: value[:24],
)
def test_a_faulty_grid_is_refused_before_any_work(tmp_path, text, cause):
    (tmp_path / "grid.yaml").write_text(text)
    with pytest.raises(HipaceError, match=cause):
        read_grid(tmp_path / "grid.yaml", {})


def test_a_cell_is_new_when_a_file_that_it_reads_changes(tmp_path):
    (tmp_path / "grid.yaml").write_text("train: {}\naudit: {families: mine.csv}")
    ids = set()
    for child in ("pear", "plum", "pear"):
        (tmp_path / "mine.csv").write_text(f"parent,child\nfruit,apple\nfruit,{child}\n")
        ids.add(read_grid(tmp_path / "grid.yaml", {})[1][0].id)
    assert len(ids) == 2


def test_cells_are_named_by_what_tells_them_apart(tmp_path):
    text = "train: [{width: [64, 128], budget: 8, passes: 1}, {width: 64, budget: 16, passes: 1}]"
    (tmp_path / "grid.yaml").write_text(text)
    names = [cell.name for cell in read_grid(tmp_path / "grid.yaml", {})[1]]
    assert names == ["width 64, budget 8", "width 128, budget 8", "width 64, budget 16"]
