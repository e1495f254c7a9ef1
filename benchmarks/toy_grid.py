"""The grid of toy TopK SAEs: one batch of ours against a loop of SAELens SAEs."""

import numpy as np
import torch
from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig

from benchmarks.contest import Contest
from hipace_utils.toy.generator import grid
from hipace_utils.toy.runs import BETAS, Recipe, Run
from hipace_utils.toy.trainer import train

STEPS = 250


def saelens_error(run: Run, budget: int, recipe: Recipe) -> float:
    """Train one SAELens SAE from the run's start on the run's batches; its held-out error.

    This is SAELens at its fastest: `encode` and `decode` in a bare loop with fused Adam, and none
    of its trainer's logging, statistics or auxiliary loss.
    """
    width, d = run.start.shape
    sae = TopKTrainingSAE(
        TopKTrainingSAEConfig(
            d_in=d,
            d_sae=width,
            k=budget,
            apply_b_dec_to_input=False,
            rescale_acts_by_decoder_norm=False,
            use_sparse_activations=False,
        )
    )
    sae.W_dec.data = torch.tensor(run.start, dtype=torch.float32)
    sae.W_enc.data = sae.W_dec.data.T.contiguous()
    sae.b_dec.requires_grad_(False)
    # Unit atoms in the decoder alone: the selection must not see their lengths.
    decoder = TopKTrainingSAEConfig(d_in=d, d_sae=width, rescale_acts_by_decoder_norm=True)
    encoder = sae.cfg

    def error(x: torch.Tensor) -> torch.Tensor:
        sae.cfg = encoder
        code = sae.encode(x)
        sae.cfg = decoder
        return (sae.decode(code) - x).square().sum(-1).mean()

    children = torch.tensor(run.family.children, dtype=torch.float32)
    optimiser = torch.optim.Adam([sae.W_enc, sae.b_enc, sae.W_dec], betas=BETAS, fused=True)
    for step, x in enumerate(torch.from_numpy(run.batches).float() @ children):
        optimiser.param_groups[0]["lr"] = recipe.rate_at(step)
        optimiser.zero_grad()
        error(x).backward()
        optimiser.step()
    with torch.no_grad():
        return error(torch.from_numpy(run.held_out).float() @ children).item()


def agree(ours: np.ndarray, theirs: np.ndarray) -> str:
    """Rounding can flip a selection and send one model down another path, so allow a few."""
    difference = np.abs(ours / theirs - 1)
    close = int((difference < 0.01).sum())
    statement = (
        f"held-out errors within 1% for {close} of {len(ours)} SAEs "
        f"(median difference {np.median(difference):.0e})"
    )
    assert close >= 0.9 * len(ours), statement
    return statement


def contest() -> Contest:
    recipe = Recipe(steps=STEPS)
    runs = [Run.draw(cell, 0, recipe) for cell in grid([8, 16], [0.25, 0.5], [0.3, 0.5, 0.75, 1])]
    models = [(run, budget) for run in runs for budget in range(1, run.family.cell.size + 1)]
    alike = [[run for run in runs if run.family.cell.size == size] for size in (8, 16)]
    return Contest(
        case="toy_grid",
        peer="a loop of SAELens TopK SAEs",
        target=10,
        ours=lambda: np.concatenate(
            [train(some, "topk", recipe, "cpu")["error"].ravel() for some in alike]
        ),
        theirs=lambda: np.array([saelens_error(run, budget, recipe) for run, budget in models]),
        agree=agree,
        work=f"{len(models)} SAEs (16 cells, all budgets), {STEPS} batches of {recipe.batch}",
    )
