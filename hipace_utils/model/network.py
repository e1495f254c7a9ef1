"""A language model's hooks, and one pass through it that stops at the last hook needed."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hipace_utils.errors import HipaceError
from hipace_utils.hardware import FastProducts
from hipace_utils.model.info import (
    ATTENTION,
    BEFORE,
    EMBEDDING,
    HEADS,
    MIDDLE,
    MLP,
    RESIDUAL,
    STREAM_KINDS,
    ModelInfo,
    Site,
)
from hipace_utils.model.tokenizer import load_tokenizer

PRECISION_TOLERANCE = 0.05
_PROBE = (
    "On Monday we took the train to Paris and talked about dogs, red apples, music and the 12 "
    "planets that a physics teacher had once drawn for her students on the wall of a small school"
)

# Where TransformerLens's hooks are in a Transformers block: the first of these that it has.
_PROJECTIONS = [
    f"{attention}.{projection}"
    for attention in ("self_attn", "attention", "attn", "self_attention", "linear_attn")
    for projection in ("o_proj", "dense", "c_proj", "out_proj")
]
_MODULES = {
    RESIDUAL: [""],
    BEFORE: ["input"],
    HEADS: [f"{name}.input" for name in _PROJECTIONS],
    ATTENTION: _PROJECTIONS,
    MLP: ["mlp", "feed_forward"],
    MIDDLE: ["post_attention_layernorm.input", "ln_2.input"],
}
_MODULES_WITH_NORMS_AFTER = _MODULES | {
    ATTENTION: ["post_attention_layernorm"],
    MLP: ["post_feedforward_layernorm"],
    MIDDLE: ["pre_feedforward_layernorm.input", "mlp.input"],
}

Watcher = Callable[[Tensor], Tensor | None]


class _Captured(BaseException):
    """Ends a pass early. It is no `Exception`, so that no library on the way swallows it."""


class _InFloat32(TorchFunctionMode):
    """Widens each half-precision tensor as it is used, so the model is never copied whole."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wide(x: Any) -> Any:
            return x.float() if isinstance(x, Tensor) and _is_half(x.dtype) else x

        return func(*map(wide, args), **{name: wide(x) for name, x in (kwargs or {}).items()})


def _is_half(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16)


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """No dropout, gradients or autocast. Each module gets its own mode back afterwards."""
    training = [module for module in network.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad(), torch.autocast(next(network.parameters()).device.type, enabled=False):
            yield
    finally:
        for module in training:
            module.training = True


class LanguageModel:
    """A Transformers `network`, behind TransformerLens's `bridge` unless it is a caller's own.

    A bridge replaces the network's modules, so a caller's network gets PyTorch's hooks instead.
    """

    def __init__(self, info: ModelInfo, model: Any) -> None:
        self.info, self.tokenizer, self.exact = info, load_tokenizer(info), FastProducts()
        self.network: Any = getattr(model, "original_model", model)
        self.bridge: Any = None if model is self.network else model
        weight = self.network.get_input_embeddings().weight
        self.device, self.dtype = weight.device, weight.dtype
        lists = [m for m in self.network.get_decoder().modules() if isinstance(m, nn.ModuleList)]
        self.blocks: Any = next((found for found in lists if len(found) == info.n_layers), None)
        if self.blocks is None or self.tokenizer.size > len(weight):
            raise HipaceError(f"The weights of {info.label} do not fit its config or tokenizer.")
        self._checked: set[Site] = set()

    def _module(self, site: Site) -> tuple[nn.Module, bool]:
        """The module at a site, and whether the site is its input."""
        if site.kind == EMBEDDING:
            return self.network.get_input_embeddings(), False
        block = self.blocks[site.layer]
        names = (
            _MODULES_WITH_NORMS_AFTER if hasattr(block, "post_feedforward_layernorm") else _MODULES
        )
        for name in names.get(site.kind, [site.kind]):
            path = name.removesuffix("input").rstrip(".")
            with suppress(AttributeError):
                return block.get_submodule(path), path != name
        raise self._lacks(site)

    def _lacks(self, site: Site) -> HipaceError:
        return HipaceError(f"{self.info.label} has no hook {site.hook}. Choose another hook.")

    def hooked(self, site: Site, watch: Watcher) -> Any:
        """A context in which `watch` sees each activation [row, position, width] at a site.

        If it returns a tensor, that is added to the activation.
        """
        head, scale = site.head, 1.0
        name = site.hook.removesuffix(f".{head}")

        def visit(value: Any, hook: Any = None) -> Any:
            if isinstance(value, tuple):
                return (visit(value[0]), *value[1:])
            flat, columns = value.flatten(2), slice(None)
            if head is not None:
                size = flat.shape[-1] // self.network.config.get_text_config().num_attention_heads
                columns = slice(head * size, (head + 1) * size)
            if (offset := watch(flat[..., columns].float() * scale)) is None:
                return value
            flat = flat.clone()
            flat[..., columns] += offset / scale
            return flat.view_as(value)

        if self.bridge is not None and site.kind in (*STREAM_KINDS, HEADS):
            if name not in self.bridge.hook_dict:
                raise self._lacks(site)
            return self.bridge.hooks(fwd_hooks=[(name, visit)])
        module, is_input = self._module(site)
        if site.kind in (ATTENTION, MLP):
            scale = getattr(self.blocks[site.layer], "residual_multiplier", 1.0)
        if is_input:
            return module.register_forward_pre_hook(lambda _, inputs: visit(inputs))
        return module.register_forward_hook(lambda _, inputs, output: visit(output))

    def _read(self, ids: Tensor, sites: Sequence[Site], mode: Any, **inputs: Any) -> list[Tensor]:
        found: dict[Site, Tensor] = {}

        def keep(site: Site, activation: Tensor) -> None:
            found[site] = activation
            if len(found) == len(set(sites)):
                raise _Captured

        with evaluating(self.network), ExitStack() as hooks, suppress(_Captured):
            for site in set(sites):
                hooks.enter_context(self.hooked(site, partial(keep, site)))
            with mode:
                self.network(ids.to(self.device), **{"use_cache": False, **inputs})
        for site in sites:
            if site not in found or not found[site].numel():
                raise self._lacks(site)
        return [found[site] for site in sites]

    def check(self, site: Site) -> None:
        """Refuse a site that half precision spoils, or that is not where its name says."""
        if site in self._checked:
            return
        ids = torch.tensor(self.tokenizer.encode([_PROBE]))
        if _is_half(self.dtype):
            half, exact = (self._read(ids, [site], m)[0][0] for m in (self.exact, _InFloat32()))
            spread = (exact - exact.median(0).values).norm(dim=1)
            error = float(((half - exact).norm(dim=1) / spread).median())
            if not error <= PRECISION_TOLERANCE:
                size = f"{error:.0%}" if math.isfinite(error) else "infinitely"
                cure = "Call `model.float()`" if self.info.loaded else "Use dtype float32"
                raise HipaceError(
                    f"In {str(self.dtype).removeprefix('torch.')}, {self.info.label}'s activations "
                    f"at {site.hook} are {size} off those in float32, where "
                    f"{PRECISION_TOLERANCE:.0%} is allowed. {cure}."
                )
        if self.bridge is None and site.kind in (ATTENTION, MLP, MIDDLE):
            kinds = [MIDDLE, MLP] if site.kind == MIDDLE else [BEFORE, ATTENTION, MLP]
            sites = [Site(self.info, self.info.hook(site.layer, k)) for k in [RESIDUAL, *kinds]]
            whole, *parts = self._read(ids, sites, _InFloat32())
            if (sum(parts) - whole).norm() > 1e-3 * whole.norm():
                raise self._lacks(site)
        self._checked.add(site)

    def _centred(self, site: Site, x: Tensor) -> Tensor:
        """As TransformerLens's `fold_value_biases` and `center_writing_weights` leave it."""
        if site.kind == HEADS:
            # A lone token attends to itself, so a zero input gives the values' constant part.
            with self.hooked(Site(self.info, self.info.hook(site.layer, BEFORE)), torch.neg):
                return x - self._read(torch.tensor([[0]]), [site], self.exact)[0]
        rms = any("RMS" in type(module).__name__ for module in self.blocks[0].modules())
        return x if rms else x - x.mean(-1, keepdim=True)

    def capture(
        self,
        ids: Tensor,
        sites: Sequence[Site],
        products: FastProducts | None = None,
        **inputs: Any,
    ) -> list[Tensor]:
        """Each site's activations [row, position, width], in float32, for token `ids`."""
        for site in sites:
            if (site.model, site.bos) != (self.info, sites[0].bos):
                raise ValueError("The sites of one pass must agree on the model and on BOS.")
            self.check(site)
        found = self._read(ids, sites, products or self.exact, **inputs)
        return [self._centred(s, x) if s.centred else x for s, x in zip(sites, found, strict=True)]
