"""Word activations, against batched `run_with_cache` with `stop_at_layer`."""

import numpy as np
import torch

from benchmarks.contest import Contest
from hipace_utils.builtin import inputs, wordnet_families
from hipace_utils.families.family import vocabulary
from hipace_utils.model.info import Site, paper_model
from hipace_utils.model.loading import load_model
from hipace_utils.model.prompts import word_activations
from hipace_utils.settings import Settings

LAYER = 6
PEER_BATCH = 128


def contest() -> Contest:
    settings = Settings(device="cpu")
    model = load_model(paper_model(), settings.runtime)
    site = Site(model.info, model.info.hook(LAYER))
    words = vocabulary([f for f in wordnet_families(model.info) if f.split == "discovery"])
    templates = inputs(settings).templates

    def ours() -> np.ndarray:
        return word_activations(model, words, templates, [site], settings.batch_size)[0]

    @torch.no_grad()
    def theirs() -> np.ndarray:
        found = []
        for template in templates:  # one template's prompts have one length, so need no padding
            ids = torch.tensor(model.tokenizer.encode([template.format(word) for word in words]))
            for batch in ids.split(PEER_BATCH):
                _, cache = model.bridge.run_with_cache(
                    batch, names_filter=site.hook, stop_at_layer=LAYER + 1
                )
                found.append(cache[site.hook][:, -1])
        return torch.cat(found).reshape(len(templates), len(words), -1).numpy()

    def agree(first: np.ndarray, second: np.ndarray) -> str:
        error = (np.linalg.norm(first - second, axis=-1) / np.linalg.norm(second, axis=-1)).max()
        statement = f"largest relative error {error:.0e}"
        assert error < 1e-4, statement
        return statement

    work = f"{len(words)} words in {len(templates)} templates, Pythia-160m layer {LAYER}"
    return Contest("prompts", "TransformerLens run_with_cache", 5, ours, theirs, agree, work)
