"""Training a TopK, Matryoshka or Archetypal SAE on real activations."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import normalize

from hipace_utils import lock
from hipace_utils.dictionaries.architectures import Code, archetypal_atoms, loss
from hipace_utils.dictionaries.conditioning import Conditioning
from hipace_utils.dictionaries.dictionary import topk_sae
from hipace_utils.dictionaries.optimiser import Adam
from hipace_utils.dictionaries.recipe import Recipe
from hipace_utils.dictionaries.scratch import ScratchActivations
from hipace_utils.dictionaries.sparse import sparse_decode, sparse_encode
from hipace_utils.hardware import has_bfloat16
from hipace_utils.progress import progress

_RULES = lock.section("recipe")
_SAMPLE_ROWS = 16_384
_FEWEST_STEPS = 100
_LLOYD_ROUNDS = 8

Decoder = tuple[Callable[[], Tensor], dict[Tensor, float]]
"""A function that gives the atoms, and the weights behind them with their learning rates."""


def _k_means(points: Tensor, count: int) -> Tensor:
    centres = points[:count].clone()
    for _ in range(_LLOYD_ROUNDS):
        nearest = torch.cat([torch.cdist(part, centres).argmin(1) for part in points.split(2048)])
        sums = torch.zeros_like(centres).index_add_(0, nearest, points)
        sizes = nearest.bincount(minlength=count)[:, None]
        centres = torch.where(sizes > 0, sums / sizes.clamp_min(1), centres)
    return centres


def _free_decoder(targets: Tensor, width: int, rate: float) -> Decoder:
    """Atoms that start as data points."""
    atoms = Parameter(normalize(targets[:width]))
    return lambda: atoms, {atoms: rate}


def _archetypal_decoder(targets: Tensor, width: int, rate: float) -> Decoder:
    """Atoms in the hull of as many k-means centroids, each starting nine tenths on its own."""
    centroids = _k_means(targets, width)
    centroids /= centroids.norm(dim=1).mean()
    device = centroids.device
    mixing = Parameter(math.log(9 * width) * torch.eye(width, device=device))
    relaxation = Parameter(torch.zeros_like(centroids))

    def atoms() -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device)):
            return archetypal_atoms(mixing, centroids, relaxation, _RULES["archetypal_bound"])

    return atoms, {relaxation: rate, mixing: _RULES["mixing_rate"]}


@torch.no_grad()
def _start_encoder(
    conditioning: Conditioning, atoms: Tensor, sample: Tensor, budget: int
) -> tuple[Tensor, float]:
    """An encoder that matches the atoms, and the one gain that brings its code to size."""
    targets, inputs = conditioning.views(sample)
    encoder = conditioning.matched_encoder(atoms)
    guess = sparse_decode(sparse_encode(inputs, encoder, budget), atoms)
    return Parameter(encoder), float((guess * targets).sum() / guess.square().sum())


def train(data: ScratchActivations, recipe: Recipe, device: torch.device, label: str) -> Any:
    """A trained SAE, as an SAELens TopK object that reads raw activations."""
    rng = np.random.default_rng(recipe.seed)
    rows = min(data.rows, max(_SAMPLE_ROWS, recipe.width))
    sample = next(data.batches(rows, rng)).to(device, torch.float32)
    conditioning = Conditioning(sample, _RULES["whitening"])
    # Adam moves every entry by about the rate, and a unit atom's entries scale as 1/sqrt(d).
    rate = _RULES["rate_times_root_d"] / math.sqrt(data.d_model)
    start = _archetypal_decoder if recipe.architecture == "archetypal" else _free_decoder
    atoms, rates = start(conditioning.targets(sample), recipe.width, rate)
    encoder, gain = _start_encoder(conditioning, atoms(), sample[-2048:], recipe.budget)
    offset = Parameter(torch.zeros_like(conditioning.mean))
    del sample

    seen = recipe.passes * data.rows
    size = max(32, min(_RULES["batch"], seen // _FEWEST_STEPS))
    steps = seen // size
    adam = Adam({encoder: rate, offset: rate, **rates}, [encoder, atoms()], tuple(_RULES["betas"]))
    nested = _RULES["matryoshka_shares"] if recipe.architecture == "matryoshka" else []
    prefixes = [max(1, round(share * recipe.width)) for share in nested]

    batches = data.batches(size, rng)
    for step in progress(range(steps), label):
        (targets, inputs), decoder = conditioning.views(next(batches)), atoms()
        values, indices = sparse_encode(inputs, encoder, recipe.budget, adam.terms.get(encoder))
        decode = partial(sparse_decode, atoms=decoder, collected=adam.terms.get(decoder))
        loss(targets - offset, Code(gain * values, indices), decode, prefixes).backward()
        adam.step(min((step + 1) / (_RULES["warm_up"] * steps), 1 - step / steps))

    with torch.no_grad():
        raw_encoder, decoder, centre, bias = conditioning.fold(gain * encoder, atoms(), offset)
    return topk_sae(raw_encoder, decoder, centre, bias, recipe.budget)
