"""What may be written, and what is never lost."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

from hipace_utils.errors import HipaceError
from hipace_utils.outputs import Outputs, files_in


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
