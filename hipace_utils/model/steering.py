"""Next-token logits after adding vectors to one token's activation, for many variants at once.

An edit cannot reach the layers below its hook or the tokens before its position. So the lower
layers run once for each prompt, and the upper layers run on one row for each prompt: its opening
tokens once, then a branch for each variant that attends to them. Only the branches' last tokens
are unembedded.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hipace_utils.errors import HipaceError
from hipace_utils.model.info import RESIDUAL, Site, parse_hook
from hipace_utils.model.loading import LanguageModel
from hipace_utils.model.prompts import PACK_TOKENS, Pack, Prompt, ancestor_mask, pad
from hipace_utils.progress import progress

LOGIT_TOLERANCE = 0.02


class _Reached(BaseException):
    """Ends a pass early, with a block's output. Libraries do not swallow a `BaseException`."""


def _branched(prompt: Prompt, span: int, variants: int) -> Pack:
    """The prompt's opening, then `variants` copies of its last `span` tokens."""
    fork = len(prompt) - span
    positions = [*range(fork), *[*range(fork, len(prompt))] * variants]
    parents = [fork - 1 if at == fork else node - 1 for node, at in enumerate(positions)]
    ends = [fork + span * (variant + 1) - 1 for variant in range(variants)]
    return Pack([prompt[at] for at in positions], parents, positions, ends)


def _adding(rows: Tensor, places: Tensor, offsets: Tensor) -> Callable[..., Tensor]:
    def add(activation: Tensor, hook: Any) -> Tensor:
        return activation.index_put((rows, places), offsets.to(activation), accumulate=True)

    return add


@dataclass(frozen=True)
class Injector:
    """Adds offsets at `site`, on the token at `position`, which counts back from the end (-1).

    With `tokens`, only those logits are computed. Offsets are [prompt, variant, d_model] and
    logits [prompt, variant, token], in float32.
    """

    model: LanguageModel
    site: Site
    position: int = -1
    tokens: Sequence[int] | None = None

    @property
    def _hook(self) -> str:
        # The bridge's `hook_resid_mid` feeds only the MLP. What attention writes joins the stream.
        return self.site.hook.replace("hook_resid_mid", "hook_attn_out")

    @property
    def _columns(self) -> list[int] | slice:
        return slice(None) if self.tokens is None else list(self.tokens)

    def _branches_in_a_row(self, prompts: Sequence[Prompt]) -> int:
        return max(1, 1 + (PACK_TOKENS - max(map(len, prompts))) // -self.position)

    def plain(self, prompts: Sequence[Prompt], offsets: Tensor) -> Tensor:
        """One whole pass for each variant of each prompt, through `run_with_hooks`."""
        ids = pad(prompts).to(self.model.device)
        rows = torch.arange(len(prompts), device=ids.device)
        lengths = torch.tensor([len(prompt) for prompt in prompts], device=ids.device)
        found = []
        with torch.no_grad(), self.model.exact:
            for offset in offsets.unbind(1):
                hooks = [(self._hook, _adding(rows, lengths + self.position, offset))]
                logits = self.model.bridge.run_with_hooks(ids, fwd_hooks=hooks)
                found.append(logits[rows, lengths - 1][:, self._columns].float())
        return torch.stack(found, 1)

    def shared(self, prompts: Sequence[Prompt], offsets: Tensor) -> Tensor:
        """The same logits, with everything that the variants have in common computed once."""
        layer, kind = parse_hook(self._hook)
        below = self.model.bridge.blocks[: layer + (kind == RESIDUAL)]
        with torch.no_grad(), self.model.exact:
            output = self._output_of(below[-1], prompts) if len(below) else None
            parts = offsets.split(self._branches_in_a_row(prompts), 1)
            return torch.cat([self._resume(below, output, prompts, part) for part in parts], 1)

    def _output_of(self, block: Any, prompts: Sequence[Prompt]) -> Any:
        def stop(module: Any, inputs: Any, output: Any) -> None:
            raise _Reached(output)

        try:
            with block.register_forward_hook(stop):
                ids = pad(prompts).to(self.model.device)
                self.model.bridge.original_model(ids, use_cache=False)
        except _Reached as reached:
            return reached.args[0]
        raise RuntimeError("The model does not call its blocks as modules.")

    def _resume(
        self, below: Sequence[Any], output: Any, prompts: Sequence[Prompt], offsets: Tensor
    ) -> Tensor:
        """Run the branches, with the blocks `below` standing in as their known `output`."""
        bridge, device = self.model.bridge, self.model.device
        batch = [_branched(prompt, -self.position, offsets.shape[1]) for prompt in prompts]
        ids, positions, ends = (
            pad([getattr(pack, part) for pack in batch]).to(device)
            for part in ("tokens", "positions", "ends")
        )
        rows = torch.arange(len(batch), device=device)[:, None]
        head = bridge.unembed.original_component

        def unembed(hidden: Tensor) -> Tensor:
            bias = None if head.bias is None else head.bias[self._columns]
            weight = head.weight if self.tokens is None else head.weight[self._columns]
            return functional.linear(hidden[rows, ends], weight, bias)

        with ExitStack() as changes:
            if len(below):
                bare = isinstance(output, Tensor)
                known = (output if bare else output[0])[rows, positions]

                def recall(block: Any, *args: Any, **kwargs: Any) -> Any:
                    hidden = block.hook_out(known)
                    return hidden if bare else (hidden, *output[1:])

                for block in below:
                    changes.enter_context(patch.dict(vars(block), forward=partial(recall, block)))
            changes.enter_context(patch.dict(vars(bridge.unembed), forward=unembed))
            add = _adding(rows, ends + 1 + self.position, offsets)
            changes.enter_context(bridge.hooks(fwd_hooks=[(self._hook, add)]))
            mask = ancestor_mask(batch, bridge.original_model.dtype).to(device)
            return bridge.original_model(
                ids, position_ids=positions, attention_mask=mask, use_cache=False
            ).logits.float()

    def sharing_is_exact(self, prompts: Sequence[Prompt], offsets: Tensor) -> bool:
        """Whether the last branch of the shortest and longest prompts equals its plain pass.

        It does not where a sliding window or ALiBi counts places in the row, where a layer is
        recurrent, or where the mask is refused.
        """
        probe = [min(prompts, key=len), max(prompts, key=len)]
        shape = (2, min(offsets.shape[1], self._branches_in_a_row(prompts)), offsets.shape[2])
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        trial = functional.normalize(noise, dim=-1) * offsets.norm(dim=-1).max()
        plain = self.plain(probe, trial[:, -1:])
        try:
            error = float((self.shared(probe, trial)[:, -1:] - plain).abs().max())
        except (ValueError, RuntimeError, TypeError, AttributeError, IndexError):
            return False
        rounding = 4 * torch.finfo(self.model.bridge.original_model.dtype).eps
        return error <= max(LOGIT_TOLERANCE, rounding * float(plain.abs().max()))

    def batches(
        self, prompts: Sequence[Prompt], offsets: np.ndarray, batch_size: int
    ) -> Iterator[Tensor]:
        """The logits of a few prompts at a time, in order. No hook is in place between batches."""
        if not -min(map(len, prompts)) <= self.position < 0:
            raise ValueError(f"Position {self.position} is not in every prompt, from its end.")
        if self._hook not in self.model.bridge.hook_dict:
            label = self.model.info.label
            raise HipaceError(f"{label} has no hook {self._hook}. Choose another hook.")
        edits = torch.as_tensor(offsets, dtype=torch.float32)
        run = self.shared if self.sharing_is_exact(prompts, edits) else self.plain
        widest = max(map(len, prompts)) - self.position * (edits.shape[1] - 1)
        at_once = max(1, batch_size // widest)
        for start in progress(range(0, len(prompts), at_once), "Interventions"):
            logits = run(prompts[start : start + at_once], edits[start : start + at_once])
            if not logits.sum(-1).isfinite().all():
                raise HipaceError("The model's logits overflowed. Run it with dtype float32.")
            yield logits


def divergence(logits: Tensor) -> Tensor:
    """KL(first variant, each variant) in nats, [prompt, variant], from whole-vocabulary logits."""
    logs = logits.log_softmax(-1)
    return ((logs[:, :1] - logs) @ logs[:, 0].exp()[..., None])[..., 0].clamp(min=0)
