"""A whole cold first-letter audit, against sae-bench's own run on the same SAE and words."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.contest import Contest
from hipace_utils.auditing.first_letter import alphabetic_tokens, judge_letter
from hipace_utils.families.family import Family
from hipace_utils.model.tokenizer import load_tokenizer
from hipace_utils.saes.dictionary import Dictionary
from hipace_utils.saes.loading import load_dictionary
from hipace_utils.settings import Settings

WORDS = 4000
PEER = Path(".venv-saebench/bin/python").absolute()


def word_by_word(dictionary: Dictionary, recorded: Path) -> str:
    """Our rule on the peer's activations, probes and main latents, against its calculator's."""
    errors: list[float] = []
    for file in recorded.glob("?.npz"):
        peer = np.load(file)
        codes, family = dictionary.encode(peer["x"]), Family(file.stem, (), "first-letter")
        ours = judge_letter(family, peer["x"], codes, dictionary.atoms, peer["probe"], peer["main"])
        np.testing.assert_array_equal(ours.absorbed[0], peer["full"])
        errors += np.abs(ours.fraction[0] - peer["fraction"]).tolist()
    assert max(errors) < 1e-5, max(errors)
    return f"{len(errors)} words' fractions differ by at most {max(errors):.0e}"


def scores(file: Path) -> str:
    result = json.loads(file.read_bytes())
    means = result["eval_result_metrics"]["mean"]
    both = (means[f"mean_{name}_score"] for name in ("absorption_fraction", "full_absorption"))
    return "{:.3f} and {:.3f} over {} letters".format(*both, len(result["eval_result_details"]))


def contest() -> Contest:
    scratch = TemporaryDirectory()
    folder, dictionary = Path(scratch.name), load_dictionary("local", Settings())
    dictionary.save(folder / "sae")
    words = alphabetic_tokens(load_tokenizer(dictionary.site.model), WORDS).values()
    (folder / "words.json").write_text(json.dumps(list(words)))

    def run(*command: Any, **variables: str) -> None:
        where = {"cwd": scratch.name, "env": os.environ | variables}
        subprocess.run(command, check=True, capture_output=True, **where)  # type: ignore[call-overload]

    def ours() -> Path:
        options = ["--families", "first-letter", "--max-words", str(WORDS), "--out", "ours"]
        with TemporaryDirectory() as empty:
            run(
                Path(sys.executable).with_name("hipace"),
                "audit",
                "sae",
                *options,
                HIPACE_CACHE=empty,
            )
        return folder / "ours" / "saebench.json"

    def theirs() -> Path:
        run(PEER, Path(__file__).with_name("saebench_peer.py"), "sae", "words.json", ".", "0")
        return folder / "peer_custom_sae_eval_results.json"

    def agree(first: Path, second: Path) -> str:
        return f"{word_by_word(dictionary, folder)}; ours {scores(first)}, its {scores(second)}"

    work = f"{WORDS:,} words, {dictionary.width:,} latents, Pythia-160m layer 6, from a cold start"
    return Contest("saebench", "sae-bench 0.6.0", 30, ours, theirs, agree, work, peer_rounds=1)
