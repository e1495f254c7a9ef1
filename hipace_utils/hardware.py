"""Where tensors live, and which matrix product is fastest there."""

import ctypes
import platform
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hipace_utils.errors import HipaceError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


@cache
def reuse_freed_memory() -> None:
    """Let this process keep up to 512 MB of freed tensors for the next ones.

    By default glibc hands large blocks back at once, and faulting them in again takes a third of
    the time of a pass through the model.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**29)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**28)


def pick_device(name: str | None) -> torch.device:
    """The named device, or a GPU if there is one, made ready for heavy work."""
    reuse_freed_memory()
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    present = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": torch.mps.device_count()}
    if (device.index or 0) >= present[device.type]:
        raise HipaceError(f"PyTorch finds no device {name!r} here. Use cpu, or leave device unset.")
    return device


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 products run in hardware. Emulated, they are slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def integer_limit() -> int:
    """The largest size of an input to `integer_product`, or 0 if float32 is faster here.

    AVX2 without VNNI adds pairs of products in 16 bits, which leaves 7 bits for the input.
    """
    return 127 if torch.cpu._is_vnni_supported() else 63 * torch.cpu._is_avx2_supported()


def integer_product(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """`x @ weight.T` for int8 tensors, as a function of `x`."""
    if torch.cpu._is_vnni_supported():
        return lambda x: torch._int_mm(x, weight.T)
    packed, zero = torch.ops.onednn.qlinear_prepack(weight, None), 64
    unscaled = torch.ones(len(weight)), torch.zeros(len(weight), dtype=torch.int64)
    as_floats: tuple[Any, ...] = 1.0, 0, torch.float32, "none", [], ""
    return lambda x: torch.ops.onednn.qlinear_pointwise(
        (x + zero).view(torch.uint8), 1.0, zero, packed, *unscaled, None, *as_floats
    )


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


def _prefers_onednn(x: Tensor) -> bool:
    """MKL leaves AMD's AVX-512 unused. On AVX2 it is the faster of the two."""
    return x.is_cpu and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_supported()


def fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, with no gradient."""
    if not _prefers_onednn(x):
        return functional.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
