"""Running an SAE's own `encode` and `decode`, quickly and with no trace in the process."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import Parameter, functional
from torch.overrides import TorchFunctionMode

from hipace_utils.errors import failing_as
from hipace_utils.hardware import FastProducts, pick_device
from hipace_utils.memory import require_memory
from hipace_utils.progress import announce, progress
from hipace_utils.saes.dictionary import lengths

_ACTIVATIONS_AT_ONCE = 2**22  # larger blocks are mapped afresh at each allocation
_PRODUCTS = (Tensor.matmul, Tensor.__matmul__, torch.matmul, torch.mm)


def as_array(tensor: Any) -> np.ndarray:
    return torch.as_tensor(tensor).detach().to_dense().to("cpu", torch.float32).numpy()


def as_csr(tensor: Tensor) -> sparse.csr_array:
    dense = as_array(tensor)
    where = np.flatnonzero(dense != 0)
    starts = np.searchsorted(where, np.arange(len(dense) + 1) * dense.shape[1])
    parts = dense.ravel()[where], (where % dense.shape[1]).astype("i4"), starts.astype("i4")
    return sparse.csr_array(parts, shape=dense.shape)


class _SparseProducts(TorchFunctionMode):
    """Inside this context, a product whose left factor is nearly all zero skips the zeros."""

    def __init__(self) -> None:
        super().__init__()
        self._transposed = cache(lambda weight: weight.T.contiguous())

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        linear = not kwargs and func is functional.linear and isinstance(args[1], Parameter)
        product = linear or (not kwargs and func in _PRODUCTS)
        if product and args[0].is_cpu and args[0].ndim == args[1].ndim == 2:
            codes = as_csr(args[0])
            if 20 * codes.nnz < args[0].numel():
                weight = self._transposed(args[1]) if linear else args[1]
                summed = functional.embedding_bag(
                    torch.from_numpy(codes.indices),
                    weight,
                    torch.from_numpy(codes.indptr[:-1]),
                    mode="sum",
                    per_sample_weights=torch.from_numpy(codes.data).to(weight.dtype),
                )
                return summed if len(args) < 3 or args[2] is None else summed + args[2]
        return func(*args, **(kwargs or {}))


class Coder:
    """Runs an SAE that is ours to use. SAELens's go to `device`; others stay where they are."""

    def __init__(self, sae: Any, device: str | None) -> None:
        if hasattr(sae, "process_sae_in"):
            sae.to(pick_device(device))
        self.sae, self.decoder = sae, torch.as_tensor(sae.W_dec)
        self._fast, self._sparse = FastProducts(), _SparseProducts()

    def _call(self, method: str, x: Tensor, inner: Any = None) -> Tensor:
        contract = (
            f"With W_dec of {len(self.decoder)} latents by {self.decoder.shape[1]} dimensions, it "
            "must take and return one tensor of one row a token."
        )
        with (
            failing_as(f"The SAE's {method} failed", contract),
            ExitStack() as undo,
            torch.no_grad(),
            torch.random.fork_rng([x.device] if x.is_cuda else []),
            torch.autocast(x.device.type, enabled=False),
            self._fast,
            inner or nullcontext(),
        ):
            undo.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
            result = torch.as_tensor(getattr(self.sae, method)(x)).to_dense()
            if result.shape != (len(x), self.decoder.shape[method == "decode"]):
                raise ValueError(f"it gave the shape {list(result.shape)} for {len(x)} tokens")
        return result if result.is_floating_point() else result.float()

    def activations(self, x: np.ndarray) -> Tensor:
        batch = torch.tensor(x, dtype=torch.float32, device=self.decoder.device)
        return self._call("encode", batch)

    def decode(self, activations: Tensor) -> np.ndarray:
        """Call it after `activations`: an SAE that normalises remembers that batch's scales."""
        return as_array(self._call("decode", activations, self._sparse))

    def batches(self, x: np.ndarray) -> Iterator[np.ndarray]:
        rows = max(64, _ACTIVATIONS_AT_ONCE // len(self.decoder))
        return (x[start : start + rows] for start in progress(range(0, len(x), rows), "Encoding"))

    def _gains(self, x: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, bool]:
        """For each row, what `decode` adds for a few latents over what `scales` predicts.

        Also whether that addition lies along the prediction.
        """
        latents = np.flatnonzero(scales)[:: max(1, len(scales) // 16)]
        code = np.zeros(len(scales), np.float32)
        sizes = np.random.default_rng(0).uniform(100, 1000, len(latents))  # to dwarf any bias
        code[latents] = sizes / scales[latents]
        rows = as_array(self.decoder[latents])
        expected = (sizes / lengths(rows)) @ rows
        silent, active = (
            self.decode(torch.zeros_like(found := self.activations(x)) + found.new_tensor(values))
            for values in (0 * code, code)
        )
        gains = (active - silent) @ expected / (expected @ expected)
        error = lengths(active - silent - np.outer(gains, expected))
        return gains, bool((error < 1e-3 * lengths(active - silent)).all())

    def _scales(self) -> tuple[np.ndarray, bool]:
        """The length that each latent adds for a unit of activation, and if it varies by row.

        It is the atom's norm, unless `decode` normalises atoms or undoes a scaling of the input.
        """
        norms = lengths(as_array(self.decoder))
        probe = np.random.default_rng(0).standard_normal((2, self.decoder.shape[1])) * [[1], [8]]
        for scales in (norms, np.sign(norms)):
            gains, fits = self._gains(probe, scales)
            if fits and not np.isclose(gains[0], gains[1], rtol=1e-2):
                return scales, True
            if fits:
                return scales if np.isclose(gains[0], 1, rtol=1e-3) else scales * gains[0], False
        announce("The SAE's decode is not linear in W_dec, so the rows' norms scale its latents.")
        return norms, False

    def encode(self, x: np.ndarray) -> sparse.csr_array:
        scales, by_row = self._scales()
        parts: list[sparse.csr_array] = []
        for batch in self.batches(x):
            codes = as_csr(self.activations(batch))
            if not parts:
                firing = codes.nnz / len(batch)
                work = f"Firing {firing:,.0f} latents on each of {len(x):,} prompts"
                require_memory(16 * firing * len(x), work)
            codes.data *= scales[codes.indices]
            if by_row:
                codes.data *= self._gains(batch, scales)[0].repeat(np.diff(codes.indptr))
            parts.append(codes)
        return sparse.vstack(parts, format="csr")
