"""Sibling nulls: 500 draws of 50 families against 32,768 atoms."""

import numpy as np
import torch

from benchmarks.contest import Contest
from hipace_utils.builtin import wordnet_families
from hipace_utils.families.family import Layout, vocabulary
from hipace_utils.metrics.gap import score
from hipace_utils.metrics.nulls import shuffled
from hipace_utils.model.info import paper_model
from hipace_utils.stats import unit

DRAWS, ATOMS, D_MODEL = 500, 32_768, 768


def one_product_a_draw(
    vectors: np.ndarray, atoms: np.ndarray, layout: Layout, draws: np.ndarray
) -> np.ndarray:
    """The gaps [draw, family], with every direction of a draw in one `torch.matmul`."""
    words, decoder = torch.from_numpy(vectors), torch.from_numpy(atoms)
    owners, sizes = torch.from_numpy(layout.owners), torch.from_numpy(layout.sizes)
    count, normalize = len(sizes), torch.nn.functional.normalize
    gaps = []
    for draw in torch.from_numpy(draws):
        h = words[draw]
        parents = normalize(torch.zeros(count, h.shape[1]).index_add_(0, owners, h))
        residuals = normalize(h - (h * parents[owners]).sum(1, keepdim=True) * parents[owners])
        best = torch.matmul(torch.cat([parents, residuals]), decoder.T).amax(1)
        gaps.append(best[:count] - torch.zeros(count).index_add_(0, owners, best[count:]) / sizes)
    return torch.stack(gaps).numpy()


def contest() -> Contest:
    families = [f for f in wordnet_families(paper_model()) if f.split == "discovery"]
    words = vocabulary(families)
    layout = Layout.of(families, words)
    rng = np.random.default_rng(0)
    atoms = unit(rng.standard_normal((ATOMS, D_MODEL), dtype=np.float32))
    vectors = 1 + rng.standard_normal((len(words), D_MODEL), dtype=np.float32)
    draws = np.array(list(shuffled(layout, DRAWS, seed=0)))

    def agree(ours: np.ndarray, theirs: np.ndarray) -> str:
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)
        return f"gaps differ by at most {np.abs(ours - theirs).max():.1e}"

    return Contest(
        case="nulls",
        peer="one float32 torch.matmul a draw",
        target=20,
        ours=lambda: score(vectors, atoms, layout, "mean", draws).gap,
        theirs=lambda: one_product_a_draw(vectors, atoms, layout, draws),
        agree=agree,
        work=f"{DRAWS} draws, {ATOMS:,} atoms, {len(families)} families",
    )
