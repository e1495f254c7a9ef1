"""The gradient of weights with a row for each latent, of which a sample touches only a few."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from hipace_utils.dictionaries import kernels


class Terms(NamedTuple):
    """Each sample adds its `rows` [sample, d], times `scales`, to the latents in `indices`."""

    rows: Tensor
    scales: Tensor
    indices: Tensor

    @staticmethod
    def joined(parts: "list[Terms]") -> "Terms":
        return parts[0] if len(parts) == 1 else Terms(*map(torch.cat, zip(*parts, strict=True)))

    def by_latent(self, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """The samples and scales in order of latent, and the `width + 1` edges between latents."""
        latents = self.indices.flatten()
        if kernels.suit(latents):
            order, edges = map(torch.from_numpy, kernels.order_by_latent(latents.numpy(), width))
        else:
            latents, order = latents.sort(stable=True)
            edges = torch.searchsorted(latents, torch.arange(width + 1, device=latents.device))
        return order // self.indices.shape[-1], self.scales.flatten().take(order), edges

    def summed(self, width: int) -> Tensor:
        samples, scales, edges = self.by_latent(width)
        return embedding_bag(samples, self.rows, edges[:-1], mode="sum", per_sample_weights=scales)
