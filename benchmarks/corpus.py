"""Corpus activations within 1% of float32, against `run_with_cache` at its best such precision."""

from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.contest import Contest
from hipace_utils.hardware import has_bfloat16
from hipace_utils.model.corpus import TOLERANCE, Corpus, capture, ordinary_tokens, relative_error
from hipace_utils.model.info import Site, paper_model
from hipace_utils.model.loading import load_model
from hipace_utils.settings import Settings

LAYER = 9
CONTEXTS = 256
PEER_BATCH = 16


def contest() -> Contest:
    settings = Settings(device="cpu")
    model = load_model(paper_model(), settings.runtime)
    site = Site(model.info, model.info.hook(LAYER))
    contexts = list(islice(Corpus().contexts(model.tokenizer, False, False), CONTEXTS))
    ids = torch.tensor(contexts)
    corpus: Any = SimpleNamespace(contexts=lambda *_: iter(contexts))  # neither side tokenises

    @torch.no_grad()
    def peer(batch: torch.Tensor, precision: str) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16 autocast"):
            _, cache = model.bridge.run_with_cache(
                batch, names_filter=site.hook, stop_at_layer=LAYER + 1
            )
        return cache[site.hook].float()

    probe = ids[:PEER_BATCH]
    precision, remark = "float32", "this processor has no bfloat16"
    if has_bfloat16(model.device):
        error = relative_error(peer(probe, "bfloat16 autocast"), peer(probe, "float32"))
        precision = "bfloat16 autocast" if error < TOLERANCE else "float32"
        remark = f"the peer under autocast is {error:.0%} off"

    def ours() -> torch.Tensor:
        batches = capture([site], corpus, settings.runtime, ids.numel())
        return torch.cat([rows.values for (rows,) in batches])

    def theirs() -> torch.Tensor:
        found = torch.cat([peer(batch, precision) for batch in ids.split(PEER_BATCH)])
        return found[ordinary_tokens(found)]

    def agree(first: torch.Tensor, second: torch.Tensor) -> str:
        error = float((first - second).norm() / second.norm())
        assert error < TOLERANCE
        return f"{error:.2%} apart; {remark}"

    work = f"{ids.numel():,} tokens, Pythia-160m layer {LAYER}"
    peer_name = f"TransformerLens run_with_cache, {precision}"
    return Contest("corpus", peer_name, 3, ours, theirs, agree, work)
