"""Downloads, against a stand-in for the Hugging Face Hub on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import constants
from sparsify import SparseCoder, SparseCoderConfig

from hipace_utils import lock
from hipace_utils.model.info import paper_model
from hipace_utils.report.results import read_results
from hipace_utils.saes.locating import health

PUBLIC = lock.section("public_dictionaries")[paper_model().name]
COMMIT = PUBLIC["revision"]


def handler_for(root, requests):
    class Handler(BaseHTTPRequestHandler):
        def answer(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in {"Content_Length": len(body), **headers}.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            requests.append(path)
            owner, name, verb, _, *file = [*path.removeprefix("/api/models").split("/")[1:], "", ""]
            folder = root / owner / name
            if owner == "gated":
                return self.answer(403, X_Error_Code="GatedRepo")
            if not folder.exists():
                return self.answer(404, X_Error_Code="RepoNotFound")
            if verb == "resolve":
                if not (found := folder.joinpath(*file)).is_file():
                    return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
                body = found.read_bytes()
                return self.answer(
                    200, body, ETag=hashlib.sha1(body).hexdigest(), X_Repo_Commit=COMMIT
                )
            files = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
            tree = [
                {"type": "file", "path": n, "size": p.stat().st_size, "oid": "0" * 40}
                for n, p in files.items()
            ]
            info = {
                "id": f"{owner}/{name}",
                "sha": COMMIT,
                "siblings": [{"rfilename": n} for n in files],
            }
            return self.answer(200, json.dumps(tree if verb == "tree" else info).encode())

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    return Handler


@pytest.fixture
def hub(tmp_path, pythia):
    """Serves `hub.root/OWNER/REPO`, and runs Python in a process that sees only this Hub."""
    root, requests = tmp_path / "hub", []
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler_for(root, requests))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    downloads = tmp_path / "downloads"
    downloads.mkdir()
    model = "models--" + paper_model().name.replace("/", "--")
    (downloads / model).symlink_to(Path(constants.HF_HUB_CACHE) / model)
    variables = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HUB_CACHE": str(downloads),
    }

    def python(code, **more):
        environment = os.environ | variables | more
        return subprocess.run(
            [sys.executable, "-c", code], env=environment, capture_output=True, text=True
        )

    def hipace(*arguments, **more):
        return python(
            f"from hipace_utils.cli.main import main; exit(main({[*map(str, arguments)]}))",
            **more,
        )

    server.root, server.requests, server.python, server.hipace = root, requests, python, hipace
    yield server
    server.shutdown()
    server.server_close()
    shutil.rmtree(tmp_path)


def test_eleuther_runs_rq2_on_a_full_size_sparsify_checkpoint(hub, quick_saes, quick, tmp_path):
    small = quick_saes[6].module()
    coder = SparseCoder(768, SparseCoderConfig(num_latents=32_768, k=32))
    with torch.no_grad():
        coder.encoder.bias.fill_(-1e3)
        coder.encoder.weight[:512], coder.encoder.bias[:512] = small.W_enc.T, small.b_enc
        coder.W_dec[:512], coder.b_dec[:] = small.W_dec, small.b_dec
    coder.save_to_disk(hub.root / PUBLIC["repository"] / "layers.6")
    parameters = ["-p", "dictionary", "eleuther", "-p", "layer", 6, "-p", "preset", "quick"]
    done = hub.hipace("run", "rq2", "--out", tmp_path / "run", *parameters)
    assert done.returncode == 0, done.stderr
    results = read_results(tmp_path / "run" / "rq2.json")
    assert results.provenance["dictionary"] == "eleuther"
    assert {c.dictionary for c in results.claims if c.value is not None} == {"eleuther"}
    assert f"/{PUBLIC['repository']}/resolve/{COMMIT}/layers.6/sae.safetensors" in hub.requests
    page = (tmp_path / "run" / "rq2.ipynb").read_text()
    assert "32,768" in page and f"{health(quick_saes[6], quick).fvu:.3f}" in page


def test_hub_and_registry_names_load(hub, quick_saes):
    quick_saes[6].save(hub.root / "someone" / "saes" / "deep" / "six")
    registered = hub.root / "jbloom" / "GPT2-Small-SAEs-Reformatted" / "blocks.6.hook_resid_pre"
    quick_saes[6].save(registered)
    before_version_6 = {
        "model_name": "gpt2-small",
        "hook_point": registered.name,
        "d_in": 768,
        "d_sae": 512,
    }
    (registered / "cfg.json").write_text(json.dumps(before_version_6))
    done = hub.python(
        "from hipace_utils.saes.locating import Settings, load_dictionary as load\n"
        "settings = Settings(model='EleutherAI/pythia-160m')\n"
        "for name in 'someone/saes:deep/six', 'gpt2-small-res-jb:blocks.6.hook_resid_pre':\n"
        "    print(load(name, settings).width, load(name, settings).site.centred)"
    )
    assert done.stdout.split() == ["512", "False", "512", "True"], done.stderr


@pytest.mark.parametrize(
    ("model", "offline", "cause"),
    [
        ("gated/gemma", "0", "Accept its licence"),
        ("nobody/nothing", "0", "Unknown name 'nobody/nothing'"),
        ("EleutherAI/pythia-160m", "1", "(375 MB) must be downloaded"),
    ],
)
def test_a_model_that_cannot_be_fetched_gets_one_message(hub, tmp_path, model, offline, cause):
    empty = {"HF_HUB_CACHE": str(tmp_path / "empty"), "HIPACE_CACHE": str(tmp_path / "cold")}
    done = hub.hipace(
        "train", "--out", tmp_path / "out", "--model", model, HF_HUB_OFFLINE=offline, **empty
    )
    assert done.returncode == 1
    assert cause in done.stderr and "Traceback" not in done.stderr


def test_a_failed_download_stops_the_run_and_no_other_dictionary_stands_in(hub, tmp_path):
    out = tmp_path / "run"
    done = hub.hipace(
        "run", "rq2", "--out", out, "-p", "dictionary", "eleuther", HF_HUB_OFFLINE="1"
    )
    assert done.returncode == 1
    assert f"{PUBLIC['repository']} (200 MB a hook) must be downloaded" in done.stderr
    assert not (out / "rq2.json").exists()
