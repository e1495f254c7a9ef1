"""Coordinates in which an SAE trains quickly, and the way back to the model's own."""

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize, pad

from hipace_utils.hardware import FastProducts, fast_linear

_CONSTANT_COLUMNS = 16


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
        variances = variances.clamp_min(
            0.01 * float(variances.median()) + 1e-9 * float(variances[-1])
        )

        def gains(wanted: Tensor) -> Tensor:
            return (wanted / wanted.sum() / variances).sqrt()

        shrunk = variances.clamp_max(variances[-2])
        self._largest_axis = axes[:, -1].to(sample).contiguous()
        self._gain, self._largest_gain = gains(shrunk)[-2:].tolist()
        evened = ((axes * gains(shrunk ** (1 - whitening))) @ axes.T).to(sample)
        self._to_input = torch.nn.Parameter(evened, requires_grad=False)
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
