"""Training a TopK, Matryoshka or Archetypal SAE on real activations, which are kept on disk."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from os import SEEK_END
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import linear, normalize, pad

from hipace_utils import cache, lock
from hipace_utils.hardware import FastProducts, fast_linear, has_bfloat16
from hipace_utils.progress import progress
from hipace_utils.saes.dictionary import topk_sae
from hipace_utils.saes.recipe import SAMPLE_ROWS, Recipe
from hipace_utils.saes.sparse import (
    Code,
    archetypal_atoms,
    learning,
    loss,
    sparse_decode,
    sparse_encode,
)

_RULES = lock.section("recipe")
_CONSTANT_COLUMNS = 16
_FEWEST_STEPS = 100
_LLOYD_ROUNDS = 8
_BLOCK_ROWS = 256
_BUFFER_BYTES = 2**27

Decoder = tuple[Callable[[], Tensor], dict[Tensor, float]]
"""A function that gives the atoms, and the weights behind them with their learning rates."""


class ScratchActivations:
    """Training rows in bfloat16, in a nameless file that the system removes even after a kill."""

    def __init__(self, d_in: int) -> None:
        self.d_in, self.rows = d_in, 0
        with cache.writing():
            cache.root().mkdir(parents=True, exist_ok=True)
            self._file = TemporaryFile(dir=cache.root())  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def append(self, activations: Tensor) -> None:
        with cache.writing():
            self._file.seek(0, SEEK_END)
            self._file.write(activations.to("cpu", torch.bfloat16).view(torch.int16).numpy().data)
            self._file.flush()
        self.rows += len(activations)

    def read(self, start: int = 0, rows: int | None = None) -> Tensor:
        """The rows from `start` on, in the order in which they came: all, or at most `rows`."""
        found = np.empty((min(rows or self.rows, self.rows - start), self.d_in), np.int16)
        self._file.seek(int(start) * self.d_in * 2)
        self._file.readinto(found.data)
        return torch.from_numpy(found).view(torch.bfloat16)

    def batches(self, size: int, rng: np.random.Generator) -> Iterator[Tensor]:
        """Shuffled batches without end. Every row comes once in each pass."""
        blocks = max(1, _BUFFER_BYTES // (_BLOCK_ROWS * self.d_in * 2))
        left = torch.empty((0, self.d_in), dtype=torch.bfloat16)
        while True:
            starts = rng.permutation(np.arange(0, self.rows, _BLOCK_ROWS))
            for some in np.array_split(starts, -(-len(starts) // blocks)):
                rows = torch.cat([left, *(self.read(start, _BLOCK_ROWS) for start in sorted(some))])
                order = torch.from_numpy(rng.permutation(len(rows)))
                whole = len(rows) - len(rows) % size
                for first in range(0, whole, size):
                    yield rows.index_select(0, order[first : first + size])
                left = rows[order[whole:]]


class Conditioning:
    """Two linear views of centred activations, each with a mean squared norm of 1.

    The *target* view shrinks the largest principal component to the size of the second: left
    alone, it can hold most of the variance and starve most latents. The *input* view also evens
    out the other components, which speeds up the encoder's learning, and has constant columns that
    stand in for the encoder's bias. Both fold into the weights.

    `whitening` runs from 0, where the input view is the target view, to 1, fully white.
    """

    def __init__(self, sample: Tensor, whitening: float) -> None:
        self.mean = sample.mean(0)
        centred = (sample - self.mean).T.contiguous()
        covariance = fast_linear(centred, centred) / (len(sample) - 1)
        variances, axes = torch.linalg.eigh(covariance.cpu().double())
        variances = variances.clamp_min(0.01 * variances.median() + 1e-9 * variances[-1])

        def gains(wanted: Tensor) -> Tensor:
            return (wanted / wanted.sum() / variances).sqrt()

        shrunk = variances.clamp_max(variances[-2])
        self._largest_axis = axes[:, -1].float().to(sample).contiguous()
        self._gain, self._largest_gain = gains(shrunk)[-2:].tolist()
        evened = ((axes * gains(shrunk ** (1 - whitening))) @ axes.T).float().to(sample)
        self._to_input = Parameter(evened, requires_grad=False)
        self._constant = 0.3 * len(self.mean) ** -0.5
        self._products = FastProducts(rounded=True)

    def _target_view(self, x: Tensor, power: int = 1) -> Tensor:
        """The target view of centred `x`, or with a `power` of -1 the way back."""
        gain, extra = self._gain**power, self._largest_gain**power - self._gain**power
        along = (x @ self._largest_axis).unsqueeze(-1)
        return (gain * x).addcmul_(along, self._largest_axis, value=extra)

    def targets(self, x: Tensor) -> Tensor:
        return self._target_view(x - self.mean)

    @torch.no_grad()
    def views(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The targets and the inputs for raw activations."""
        centred = x.to(self.mean.device).to(self.mean, copy=True).sub_(self.mean)
        with self._products:
            inputs = linear(centred, self._to_input)
        return self._target_view(centred), pad(inputs, (0, _CONSTANT_COLUMNS), value=self._constant)

    def matched_encoder(self, atoms: Tensor) -> Tensor:
        """Unit encoder rows with no bias, each the input that one of the `atoms` stands for."""
        matched = fast_linear(self._target_view(atoms, -1), self._to_input)
        return pad(normalize(matched), (0, _CONSTANT_COLUMNS))

    def fold(self, encoder: Tensor, decoder: Tensor, offset: Tensor) -> tuple[Tensor, ...]:
        """Encoder, decoder, decoder bias and encoder bias that act on raw activations."""
        weights, constants = encoder.split([len(self.mean), _CONSTANT_COLUMNS], dim=1)
        raw_encoder, shift = fast_linear(weights, self._to_input), self._target_view(offset, -1)
        bias = self._constant * constants.sum(1) + raw_encoder @ shift
        return raw_encoder, self._target_view(decoder, -1), self.mean + shift, bias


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


def _fit(data: ScratchActivations, recipe: Recipe, device: torch.device, label: str) -> Any:
    rng = np.random.default_rng(recipe.seed)
    rows = min(data.rows, max(SAMPLE_ROWS, recipe.width))
    sample = next(data.batches(rows, rng)).to(device, torch.float32)
    conditioning = Conditioning(sample, _RULES["whitening"])
    # Adam moves every entry by about the rate, and a unit atom's entries scale as 1/sqrt(d).
    rate = _RULES["rate_times_root_d"] / math.sqrt(data.d_in)
    start = _archetypal_decoder if recipe.architecture == "archetypal" else _free_decoder
    atoms, rates = start(conditioning.targets(sample), recipe.width, rate)
    encoder, gain = _start_encoder(conditioning, atoms(), sample[-2048:], recipe.budget)
    offset = Parameter(torch.zeros_like(conditioning.mean))
    del sample

    seen = recipe.passes * data.rows
    size = max(32, min(_RULES["batch"], seen // _FEWEST_STEPS))
    steps = seen // size
    groups = [{"params": [w], "lr": lr} for w, lr in {encoder: rate, offset: rate, **rates}.items()]
    adam = torch.optim.Adam(groups, betas=tuple(_RULES["betas"]), eps=1e-12, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        adam, lambda step: min((step + 1) / (_RULES["warm_up"] * steps), 1 - step / steps)
    )
    nested = _RULES["matryoshka_shares"] if recipe.architecture == "matryoshka" else []
    prefixes = [max(1, round(share * recipe.width)) for share in nested]

    batches = data.batches(size, rng)
    for _ in progress(range(steps), label):
        targets, inputs = conditioning.views(next(batches))
        values, indices = sparse_encode(inputs, encoder, recipe.budget)
        decode = partial(sparse_decode, atoms=atoms())
        loss(targets - offset, Code(gain * values, indices), decode, prefixes).backward()
        adam.step()
        adam.zero_grad()
        schedule.step()

    with torch.no_grad():
        raw_encoder, decoder, centre, bias = conditioning.fold(gain * encoder, atoms(), offset)
    return topk_sae(raw_encoder, decoder, centre, bias, recipe.budget)


def train(data: ScratchActivations, recipe: Recipe, device: torch.device, label: str) -> Any:
    """A trained SAE, as an SAELens TopK object that reads raw activations."""
    with learning(device):
        return _fit(data, recipe, device, label)
