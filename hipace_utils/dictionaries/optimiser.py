"""Adam for a sparse dictionary."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from hipace_utils.dictionaries import kernels
from hipace_utils.dictionaries.gradients import Terms

_EPSILON = 1e-12


class Adam:
    """Moves each of the weights in `rates` at its own rate.

    On a CPU, the `sparse` ones step straight from the terms of their gradient, which the backward
    pass leaves in `terms`. Writing the whole gradient to memory and reading it back is slower.
    """

    def __init__(
        self, rates: Mapping[Tensor, float], sparse: Iterable[Tensor], betas: tuple[float, float]
    ) -> None:
        self._rates, self._betas, self._steps = rates, betas, 0
        self.terms: dict[Tensor, list[Terms]] = {
            weights: [] for weights in sparse if kernels.suit(weights) and weights in rates
        }
        self._moments = {w: w.new_zeros(len(w), 2, w.shape[1]) for w in self.terms}
        groups = [{"params": [weights]} for weights in rates if weights not in self.terms]
        self._dense = torch.optim.Adam(groups, betas=betas, eps=_EPSILON, fused=True)

    def step(self, share: float) -> None:
        """One step at a `share` of the rates. It uses up the gradients."""
        for group in self._dense.param_groups:
            group["lr"] = share * self._rates[group["params"][0]]
        self._dense.step()
        self._dense.zero_grad()

        self._steps += 1
        of_mean, of_square = (1 - beta**self._steps for beta in self._betas)
        root = math.sqrt(of_square)
        for weights, parts in self.terms.items():
            terms = Terms.joined(parts)
            rate = share * self._rates[weights] * root / of_mean
            constants = torch.tensor([rate, *self._betas, _EPSILON * root])
            ordered = terms.by_latent(len(weights))
            kernels.adam_from_terms(
                weights, self._moments[weights], terms.rows, *ordered, constants
            )
            parts.clear()
