"""Injections into the running model: shared work against batched `run_with_hooks`."""

import numpy as np
import torch

from benchmarks.contest import Contest
from hipace_utils.builtin import wordnet_families
from hipace_utils.model.info import Site, paper_model
from hipace_utils.model.loading import load_model
from hipace_utils.model.steering import LOGIT_TOLERANCE, Injector
from hipace_utils.settings import Settings, validated
from hipace_utils.stats import unit

PROMPTS, VARIANTS, LAYER = 32, 16, 6
PROMPT, STRENGTH = "The {} is a kind of", 8
PEER_ROWS = 128


def agree(ours: np.ndarray, theirs: np.ndarray) -> str:
    error, largest = np.abs(ours - theirs).max(), np.abs(theirs).max()
    statement = f"every logit equal to {error:.0e} (the largest is {largest:.0f})"
    assert error <= LOGIT_TOLERANCE, statement
    return statement


def contest() -> Contest:
    settings = validated(Settings, {"device": "cpu"})
    model = load_model(paper_model(), settings.runtime)
    site = Site(model.info, model.info.hook(LAYER))
    families = wordnet_families(model.info)[:PROMPTS]
    prompts = model.tokenizer.encode([PROMPT.format(family.children[0]) for family in families])
    shape = (PROMPTS, VARIANTS, model.info.d_model)
    offsets = STRENGTH * unit(np.random.default_rng(0).standard_normal(shape, dtype=np.float32))

    def ours() -> np.ndarray:
        batches = Injector(model, site).batches(prompts, offsets, settings.batch_size)
        return torch.cat(list(batches)).numpy()

    def theirs() -> np.ndarray:
        """The peer at its fastest: large batches, no gradients, one position unembedded."""
        ids = torch.tensor(prompts).repeat_interleave(VARIANTS, 0)
        edits = torch.from_numpy(offsets).flatten(0, 1)
        found = []
        for rows, edit in zip(ids.split(PEER_ROWS), edits.split(PEER_ROWS), strict=True):

            def add(activation: torch.Tensor, hook: object, edit: torch.Tensor = edit) -> None:
                activation[:, -1] += edit

            with torch.no_grad():
                logits = model.bridge.run_with_hooks(
                    rows, fwd_hooks=[(site.hook, add)], logits_to_keep=1, use_cache=False
                )
            found.append(logits[:, -1])
        return torch.cat(found).unflatten(0, (PROMPTS, VARIANTS)).numpy()

    return Contest(
        case="interventions",
        peer="batched TransformerLens run_with_hooks",
        target=3,
        ours=ours,
        theirs=theirs,
        agree=agree,
        work=f"{PROMPTS} prompts with {VARIANTS} injections each at layer {LAYER} of Pythia-160m, "
        "whole-vocabulary logits",
    )
