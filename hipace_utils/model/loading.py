"""A loaded language model, and one pass through it that stops at the last hook needed."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hipace_utils import lock
from hipace_utils.errors import HipaceError
from hipace_utils.hardware import FastProducts, has_bfloat16, pick_device
from hipace_utils.model.info import ModelInfo, Site
from hipace_utils.model.tokenizer import load_tokenizer, model_folder
from hipace_utils.progress import announce
from hipace_utils.settings import Runtime, Settings


class _Captured(BaseException):
    """Ends a pass early. It is no `Exception`, so that no library on the way swallows it."""


def _gelu(x: Tensor) -> Tensor:
    """GPT-2's GELU through `(1 + tanh(u))/2 = sigmoid(2u)`, which is far quicker on a CPU."""
    return x.square().mul_(0.044715).add_(1).mul_(x).mul_((8 / torch.pi) ** 0.5).sigmoid_().mul_(x)


class LanguageModel:
    """A Hugging Face model behind TransformerLens's bridge, with its weights unprocessed."""

    def __init__(self, info: ModelInfo, device: torch.device, dtype: str) -> None:
        from transformer_lens.model_bridge import TransformerBridge
        from transformers.activations import NewGELUActivation
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        announce(f"Loading {info.label}")
        self.info, self.device = info, device
        self.tokenizer = load_tokenizer(info)
        folder: Path = model_folder(info, weights=True)
        try:
            self.bridge: Any = TransformerBridge.boot_transformers(
                str(folder), device=device, dtype=getattr(torch, dtype), trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise HipaceError(f"TransformerLens cannot load {info.label}: {reason}") from None
        self.bridge.eval().requires_grad_(False)
        for module in self.bridge.original_model.modules():
            if isinstance(module, NewGELUActivation):
                module.forward = _gelu
        self.exact = FastProducts()

    def capture(
        self,
        ids: Tensor,
        sites: Sequence[Site],
        products: FastProducts | None = None,
        **inputs: Tensor,
    ) -> list[Tensor]:
        """Each site's activations [row, position, d_model], in float32, for token `ids`."""
        found: dict[str, Tensor] = {}
        hooks = {site.hook for site in sites}

        def keeper(name: str) -> Any:
            def keep(activation: Tensor, hook: Any) -> None:
                found[name] = activation.float()
                if len(found) == len(hooks):
                    raise _Captured

            return keep

        if missing := sorted(hooks - set(self.bridge.hook_dict)):
            raise HipaceError(f"{self.info.label} has no hook {missing[0]}. Choose another hook.")
        inputs = {name: value.to(self.device) for name, value in inputs.items()}
        try:
            with (
                torch.no_grad(),
                products or self.exact,
                self.bridge.hooks(fwd_hooks=[(name, keeper(name)) for name in hooks]),
            ):
                self.bridge.original_model(ids.to(self.device), use_cache=False, **inputs)
        except _Captured:
            pass
        raw = [found[site.hook] for site in sites]
        return [
            x - x.mean(-1, keepdim=True) if s.centred else x
            for s, x in zip(sites, raw, strict=True)
        ]


_load = lru_cache(maxsize=1)(LanguageModel)


def load_model(info: ModelInfo, settings: Runtime | Settings) -> LanguageModel:
    """The model on the settings' device. The last one loaded stays in memory."""
    return _load(info, pick_device(settings.device), settings.dtype)


TOLERANCE = 0.01


def ordinary_tokens(activations: Tensor) -> Tensor:
    """Which of [context, position] to keep: first tokens and huge norms swamp the variance."""
    norms = activations.norm(dim=-1)
    limit = lock.section("corpus")["outlier_factor"] * norms.median(-1, keepdim=True).values
    keep = norms <= limit
    keep[:, 0] = False
    return keep


def relative_error(rounded: Tensor, exact: Tensor) -> float:
    """The size of the difference against the size of `exact`, over the tokens that are kept."""
    keep = ordinary_tokens(exact)
    return float((rounded - exact)[keep].norm() / exact[keep].norm())


def choose_products(model: LanguageModel, ids: Tensor) -> FastProducts:
    """bfloat16 products, if the hardware has them and every layer stays within 1% of float32."""
    if not has_bfloat16(model.device):
        return model.exact
    sites = [Site(model.info, model.info.hook(layer)) for layer in range(model.info.n_layers)]
    products = FastProducts(rounded=True)
    pairs = zip(model.capture(ids, sites, products), model.capture(ids, sites), strict=True)
    return products if all(relative_error(*pair) < TOLERANCE for pair in pairs) else model.exact


def corpus_activations(
    model: LanguageModel, contexts: Iterable[Sequence[int]], sites: Sequence[Site], batch_size: int
) -> Iterator[list[Tensor]]:
    """For each batch of contexts, every site's ordinary tokens [token, d_model], from one pass."""
    stream = iter(contexts)
    at_once = max(1, batch_size // lock.section("corpus")["context"])
    products = None
    while batch := list(islice(stream, at_once)):
        ids = torch.tensor(batch)
        products = products or choose_products(model, ids[:4])
        yield [found[ordinary_tokens(found)] for found in model.capture(ids, sites, products)]
