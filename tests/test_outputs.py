"""What may be written, and what is never lost."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import nbformat
import pytest

from hipace_utils.errors import HipaceError
from hipace_utils.outputs import Outputs, files_in
from hipace_utils.report.results import read_results
from hipace_utils.saes.loading import load_dictionary
from hipace_utils.settings import Settings

RELEASED = Path(__file__).with_name("format1")


def contents(folder):
    return {name: (folder / name).read_text() for name in files_in(folder)}


@pytest.mark.parametrize("name", ["a/b.csv", "a/*.csv", "a/"])
def test_a_users_file_is_refused_at_once(tmp_path, name):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "b.csv").write_text("mine")
    with pytest.raises(HipaceError, match="not written by HiPACE"):
        Outputs(tmp_path, [name])


def test_a_file_is_ours_until_it_is_edited(tmp_path):
    for text in ("first", "second"):
        Outputs(tmp_path, ["a.csv"]).write("a.csv", text)
    out = Outputs(tmp_path, ["a.csv"])
    assert out.intact(["a.csv"])
    (tmp_path / "a.csv").write_text("edited during the run")
    assert not out.intact(["a.csv"])
    for attempt in (lambda: out.write("a.csv", "third"), lambda: Outputs(tmp_path, ["*.csv"])):
        with pytest.raises(HipaceError, match="has changed since"):
            attempt()
    assert contents(tmp_path) == {"a.csv": "edited during the run"}


def test_a_notebook_that_was_only_saved_again_is_moved_aside_and_an_edited_one_refused(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("1\n2")])
    ours = nbformat.writes(notebook)
    file = Outputs(tmp_path, []).write("a.ipynb", ours)
    notebook.metadata["language_info"] = {"name": "python"}
    nbformat.write(notebook, file)
    Outputs(tmp_path, ["a.ipynb"]).write("a.ipynb", ours)
    assert [nbformat.read(f, 4) for f in tmp_path.glob(".hipace-earlier-*/*")] == [notebook]
    notebook.cells[0].source += "  # mine"
    for text in (nbformat.writes(notebook), "[]", "notes"):
        file.write_text(text)
        with pytest.raises(HipaceError, match="has changed since"):
            Outputs(tmp_path, ["a.ipynb"])


def test_a_rebuild_drops_our_stale_files_and_keeps_the_users(tmp_path):
    Outputs(tmp_path, ["site/"]).replace({"site/old.html": "old", "site/a/index.html": "one"})
    (tmp_path / "site" / "notes.txt").write_text("mine")
    Outputs(tmp_path, ["site/"]).replace({"site/a/index.html": "two"})
    assert contents(tmp_path) == {"site/a/index.html": "two", "site/notes.txt": "mine"}
    with pytest.raises(HipaceError, match="not written by HiPACE"):
        Outputs(tmp_path, ["site/"]).replace({"site/notes.txt": "ours"})


def test_inputs_and_links_are_never_replaced(tmp_path):
    Outputs(tmp_path, ["a.csv"]).write("a.csv", "ours")
    (tmp_path / "link").symlink_to("a.csv")
    with pytest.raises(HipaceError, match="is an input"):
        Outputs(tmp_path, ["a.csv"], [None, "a/name", tmp_path / "link"], overwrite=True)
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "folder").mkdir()
    for name in ("link", "dangling", "folder"):
        with pytest.raises(HipaceError, match="not written by HiPACE"):
            Outputs(tmp_path, [name])


def test_overwriting_keeps_what_is_not_ours(tmp_path):
    (tmp_path / "a.csv").write_text("mine")
    for text in ("first", "second"):
        Outputs(tmp_path, ["a.csv"], overwrite=True).write("a.csv", text)
    assert sorted(file.read_text() for file in tmp_path.rglob("a.csv")) == ["mine", "second"]


def test_a_folder_that_cannot_be_written_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(HipaceError, match="is a file"):
        Outputs(tmp_path / "file" / "out", [])
    (tmp_path / "locked").mkdir(mode=0o555)
    read_only = Path("/proc") if os.geteuid() == 0 else tmp_path / "locked"  # root ignores modes
    with pytest.raises(HipaceError, match="Cannot write to"):
        Outputs(read_only / "out", [])


@pytest.mark.parametrize("renames", [0, 1])
def test_a_kill_never_leaves_a_mixed_set_and_a_rerun_works(tmp_path, monkeypatch, renames):
    def write(text):
        Outputs(tmp_path, ["weights", "cfg"]).replace({"weights": text, "cfg": text})

    def dying(path, target, calls=count(), replace=Path.replace):  # noqa: B008
        if next(calls) == renames:
            raise KeyboardInterrupt
        return replace(path, target)

    write("old")
    monkeypatch.setattr(Path, "replace", dying)
    with pytest.raises(KeyboardInterrupt):
        write("new")
    assert "cfg" not in contents(tmp_path)
    write("newer")
    assert contents(tmp_path) == {"weights": "newer", "cfg": "newer"}


def test_runs_can_share_a_folder(tmp_path):
    def run(name):
        for n in range(10):
            Outputs(tmp_path, [f"{name}*"]).replace({f"{name}-{n}.csv": "", f"{name}.json": str(n)})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, "abcd"))
    assert len(contents(tmp_path)) == 8


@pytest.mark.parametrize("kind", ["audit", "sweep", "results"])
def test_the_first_releases_files_can_be_replaced_and_a_copy_is_kept(tmp_path, kind):
    shutil.copytree(RELEASED / kind, tmp_path, dirs_exist_ok=True)
    earlier = {name: text for name, text in contents(tmp_path).items() if "/" not in name}
    for name in earlier:
        Outputs(tmp_path, earlier).write(name, "new")
    assert {f.name: f.read_text() for f in tmp_path.glob(".hipace-earlier-*/*")} == earlier


def test_a_users_file_in_a_folder_of_the_first_release_is_still_theirs(tmp_path):
    shutil.copytree(RELEASED / "audit", tmp_path, dirs_exist_ok=True)
    (tmp_path / "families.csv").write_text("parent,child\n")
    with pytest.raises(HipaceError, match=r"families\.csv was not written"):
        Outputs(tmp_path, ["report.html", "families.csv"])


def test_the_first_releases_files_open(hipace, tmp_path):
    assert read_results(RELEASED / "results" / "proof.json").claims[0].verdict == "reproduced"
    assert hipace("compare", RELEASED / "audit", RELEASED / "sweep", "--out", tmp_path)[0] == 0
    assert "budget 24" in (tmp_path / "comparison.html").read_text()
    dictionary = load_dictionary(str(RELEASED / "saes"), Settings())
    assert (dictionary.site.hook, dictionary.atoms.shape) == ("blocks.0.hook_mlp_out", (16, 768))


def test_train_replaces_a_dictionary_only_when_told_to(hipace, tiny_gemma, tmp_path):
    shutil.copytree(RELEASED / "saes", tmp_path, dirs_exist_ok=True)
    folder, text = tmp_path / "blocks.0.hook_mlp_out", tmp_path / "text.txt"
    text.write_text("".join(f"Item {n} costs {n * n} pounds.\n" for n in range(900)))
    command = ["train", "--out", tmp_path, "--hook", folder.name, "--model", tiny_gemma]
    command += ["--corpus", text, "--width", 64, "--tokens", "4e3"]
    (folder / "activation_scaler.json").write_text('{"scaling_factor": 2}')
    assert "pass --overwrite" in hipace(*command)[2]
    assert hipace(*command, "--overwrite")[0] == 0
    assert files_in(folder) == ["cfg.json", "sae_weights.safetensors"]
    assert load_dictionary(str(folder), Settings()).atoms.shape == (64, 32)
    (folder / "cfg.json").unlink()  # as a kill leaves it
    assert hipace(*command)[0] == 0
