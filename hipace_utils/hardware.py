"""Where tensors live, and which matrix product is fastest there."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hipace_utils.errors import HipaceError


def pick_device(name: str | None) -> torch.device:
    """The named device, or else the first that is here of CUDA, MPS and the CPU."""
    present = {"cuda": torch.cuda.device_count(), "mps": torch.mps.device_count(), "cpu": 1}
    device = torch.device(name or next(kind for kind, count in present.items() if count))
    if (device.index or 0) >= present[device.type]:
        raise HipaceError(f"PyTorch finds no device {name!r} here. Use cpu, or leave device unset.")
    return device


def cpu_has(instructions: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(instructions))


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 products run in hardware. Emulated, they are slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_has("avx512_bf16")


def _prefers_onednn(x: Tensor) -> bool:
    """MKL leaves AMD's AVX-512 unused. On AVX2 it is the faster of the two."""
    return x.is_cpu and torch.backends.mkldnn.is_available() and cpu_has("avx512_vl")


def fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, with no gradient."""
    if not _prefers_onednn(x):
        return functional.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class FastProducts(TorchFunctionMode):
    """Inside this context, products with a fixed float32 weight take the fastest route.

    With `rounded`, the two factors are rounded to bfloat16 where the hardware has it; biases,
    attention and the residual stream stay in float32, which autocast does not allow. Otherwise the
    product stays in float32. Weights are converted on first use and must not change afterwards.
    """

    def __init__(self, rounded: bool = False) -> None:
        super().__init__()
        self.rounded = rounded
        self._weights: dict[Tensor, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not kwargs:
            if func is functional.linear and self._suits(*args[:2]):
                return self._product(*args)
            if func is torch.addmm and self._suits(*args[1:]):
                return self._product(args[1], args[2], args[0], transposed=True)
            if func in (Tensor.matmul, Tensor.__matmul__) and self._suits(*args):
                return self._product(args[0], args[1], transposed=True)
        return func(*args, **(kwargs or {}))

    def _suits(self, x: Tensor, weight: Tensor) -> bool:
        return (
            isinstance(weight, torch.nn.Parameter)
            and weight.ndim == 2
            and x.dtype == weight.dtype == torch.float32
            and not x.is_sparse
            and not torch.is_grad_enabled()
            and (self._rounds(x) or _prefers_onednn(x))
        )

    def _rounds(self, x: Tensor) -> bool:
        return self.rounded and has_bfloat16(x.device)

    def _product(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False
    ) -> Tensor:
        dtype = torch.bfloat16 if self._rounds(x) else torch.float32
        if weight not in self._weights:
            ready = (weight.T if transposed else weight).to(dtype).contiguous()
            packs = x.is_cpu and dtype == torch.bfloat16
            self._weights[weight] = (
                torch.ops.mkldnn._reorder_linear_weight(ready, 2048) if packs else ready
            )
        if dtype == torch.float32:
            return fast_linear(x, self._weights[weight], bias)
        product = fast_linear(x.to(dtype), self._weights[weight]).float()
        return product if bias is None else product.add_(bias)
