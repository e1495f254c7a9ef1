"""Train three SAEs with SAELens's own trainer, for `absorption.yaml` to load from a folder."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import sae_lens
import torch
from sae_lens.config import SAETrainerConfig
from sae_lens.saes.sae import SAEMetadata

from hipace_utils.hardware import has_bfloat16
from hipace_utils.model.corpus import Corpus
from hipace_utils.model.info import Site, paper_model
from hipace_utils.saes.local import saelens_metadata, training_activations
from hipace_utils.settings import Settings

SITE = Site(paper_model(), paper_model().hook(6))
TOKENS, BATCH, STEPS = 600_000, 512, 2000
SCALED = {"normalize_activations": "expected_average_only_in"}

# Chosen on FVU, L0 and dead latents alone. The broken one starts uncentred and never revives any.
RECIPES = {
    "jumprelu": ("JumpReLU", 2e-3, {
        **SCALED, "jumprelu_sparsity_loss_mode": "tanh", "jumprelu_ste_to_input": True,
        "jumprelu_bandwidth": 2.0, "jumprelu_init_threshold": 0.1, "l0_coefficient": 0.3,
        "l0_warm_up_steps": STEPS // 4, "pre_act_loss_coefficient": 3e-6,
    }),
    "batchtopk": ("BatchTopK", 2e-3, {**SCALED, "k": 32}),
    "broken": ("TopK", 5e-3, {"k": 32, "aux_loss_coefficient": 0.0}),
}  # fmt: skip


def train(name: str, data: Any) -> Any:
    kind, rate, options = RECIPES[name]
    torch.manual_seed(0)
    metadata = SAEMetadata(**saelens_metadata(SITE, Corpus()))
    config = getattr(sae_lens, f"{kind}TrainingSAEConfig")
    sae = getattr(sae_lens, f"{kind}TrainingSAE")(
        config(d_in=SITE.width, d_sae=2048, metadata=metadata, **options)
    )
    schedule = SAETrainerConfig(
        STEPS * BATCH,
        BATCH,
        lr=rate,
        lr_end=rate / 10,
        lr_warm_up_steps=STEPS // 20,
        lr_decay_steps=STEPS // 3,
        autocast=has_bfloat16(torch.device("cpu")),
        dead_feature_window=200,
        n_batches_for_norm_estimate=20,
    )
    batches = (rows.float() for rows in data.batches(BATCH, np.random.default_rng(0)))
    if name != "broken":  # in the units to which the trainer scales its input
        first = torch.cat([next(batches) for _ in range(20)])
        sae.b_dec.data = first.mean(0) * SITE.width**0.5 / first.norm(dim=1).mean()
    return sae_lens.SAETrainer(schedule, sae, batches).fit()


if __name__ == "__main__":
    folders = {name: Path(sys.argv[1]) / f"saelens-{name}" for name in RECIPES}
    if missing := [name for name, folder in folders.items() if not folder.exists()]:
        with training_activations([SITE], TOKENS, Corpus(), Settings().runtime) as (data,):
            for name in missing:
                train(name, data).save_inference_model(folders[name])
