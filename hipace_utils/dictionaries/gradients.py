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

    def by_latent(self, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """The samples and scales in order of latent, and the `width + 1` edges between latents."""
        found = kernels.order_by_latent(self.indices.flatten().cpu().numpy(), width)
        order, edges = (torch.from_numpy(part).to(self.rows.device) for part in found)
        return order // self.indices.shape[-1], self.scales.flatten().take(order), edges

    def summed(self, width: int) -> Tensor:
        samples, scales, edges = self.by_latent(width)
        return embedding_bag(samples, self.rows, edges[:-1], mode="sum", per_sample_weights=scales)
