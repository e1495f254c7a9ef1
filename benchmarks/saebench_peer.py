"""SAEBench's own first-letter run, in its own environment: `SAE_FOLDER WORDS.json OUT SEED`.

Beside its result file it leaves what its calculator saw and said, for a word-by-word comparison.
With a fifth argument the model stops after the SAE's layer, which changes the time alone.
"""

import json
import random
import shutil
import sys
from functools import partialmethod
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from sae_bench.evals.absorption import common, feature_absorption, main
from sae_bench.evals.absorption.eval_config import AbsorptionEvalConfig
from sae_lens import SAE
from transformer_lens import HookedTransformer

folder, words, out, seed, *early = sys.argv[1:]
sae = SAE.load_from_disk(folder)
with torch.no_grad():  # it wants unit decoder rows, and TopK must still pick by the old scores
    norms = sae.W_dec.norm(dim=1)
    sae.W_dec /= norms[:, None]
unscaled = sae.encode
sae.encode = lambda x: unscaled(x) * norms
calculator = feature_absorption.FeatureAbsorptionCalculator
calculate = calculator.calculate_absorption


def recorded(self: Any, sae: Any, **given: Any) -> Any:
    with patch.object(sae, "encode", wraps=sae.encode) as encode:
        found = calculate(self, sae, **given)
    if found.word_results:
        np.savez(
            Path(out) / f"{given['words'][0].strip()[0].lower()}.npz",
            x=torch.cat([call.args[0] for call in encode.call_args_list]).numpy(),
            probe=given["probe_direction"].detach().numpy(),
            main=given["main_feature_ids"],
            fraction=[word.absorption_fraction for word in found.word_results],
            full=[word.is_full_absorption for word in found.word_results],
        )
    return found


calculator.calculate_absorption = recorded
for module in (common, feature_absorption):
    module.get_alpha_tokens = lambda _: json.loads(Path(words).read_bytes())
if early:
    last = int(sae.cfg.metadata.hook_name.split(".")[1]) + 1
    HookedTransformer.forward = partialmethod(HookedTransformer.forward, stop_at_layer=last)
shutil.rmtree(common.RESULTS_DIR, ignore_errors=True)  # its cache of probes: the run is cold
random.seed(int(seed))
torch.manual_seed(int(seed))
config = AbsorptionEvalConfig(
    model_name="pythia-160m",
    llm_batch_size=32,
    min_feats_for_eval=2,
    precalc_k_sparse_probe_sae_acts=True,
)
main.run_eval(config, [("peer", sae)], "cpu", out, force_rerun=True)
