"""Activations at the last token of many short prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from hipace_utils.errors import HipaceError
from hipace_utils.model.info import Site
from hipace_utils.model.loading import LanguageModel
from hipace_utils.progress import progress

PACK_TOKENS = 128

Prompt = Sequence[int]


@dataclass
class Pack:
    """`parents[i]` is the token before token `i`, or -1; `ends` is each prompt's last token."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)


def packs(prompts: Sequence[Prompt], size: int = PACK_TOKENS) -> Iterator[Pack]:
    """Prompts in order, in packs of at most `size` tokens. A longer prompt gets its own pack."""
    pack = Pack()
    nodes: dict[tuple[int, int], int] = {}
    for prompt in prompts:
        if pack.ends and len(pack.tokens) + len(prompt) > size:
            yield pack
            pack, nodes = Pack(), {}
        node = -1
        for position, token in enumerate(prompt):
            if (node, token) not in nodes:
                nodes[node, token] = len(pack.tokens)
                pack.tokens.append(token)
                pack.parents.append(node)
                pack.positions.append(position)
            node = nodes[node, token]
        pack.ends.append(node)
    if pack.ends:
        yield pack


def pad(rows: Sequence[Sequence[int]]) -> Tensor:
    """Rows filled with zeros on the right, where a causal model cannot see them."""
    longest = max(map(len, rows))
    return torch.tensor([[*row, *[0] * (longest - len(row))] for row in rows])


def ancestor_mask(batch: Sequence[Pack], dtype: torch.dtype) -> Tensor:
    """The additive attention mask [pack, 1, token, token]."""
    longest = max(len(pack.tokens) for pack in batch)
    visible = np.tile(np.eye(longest, dtype=bool), (len(batch), 1, 1))
    for sees, pack in zip(visible, batch, strict=True):
        for node, parent in enumerate(pack.parents):
            if parent >= 0:
                sees[node] |= sees[parent]
    blocked = torch.from_numpy(~visible)[:, None]
    return torch.zeros(blocked.shape, dtype=dtype).masked_fill_(blocked, torch.finfo(dtype).min)


def _run(
    model: LanguageModel, batch: Sequence[Pack], sites: Sequence[Site], packed: bool
) -> np.ndarray:
    inputs = {}
    if packed:
        inputs["position_ids"] = pad([pack.positions for pack in batch])
        inputs["attention_mask"] = ancestor_mask(batch, model.bridge.original_model.dtype)
    found = model.capture(pad([pack.tokens for pack in batch]), sites, None, **inputs)
    rows = [row for row, pack in enumerate(batch) for _ in pack.ends]
    ends = [end for pack in batch for end in pack.ends]
    return torch.stack([activations[rows, ends] for activations in found]).cpu().numpy()


def packing_is_exact(
    model: LanguageModel, prompts: Sequence[Prompt], sites: Sequence[Site]
) -> bool:
    """Whether the end of a full pack, and the longest prompt, equal their plain passes.

    They do not where a sliding window or ALiBi counts places in the row, or the mask is refused.
    """
    longest = max(prompts, key=len)
    probe = [*prompts[: len(next(packs(prompts)).ends)], longest]
    plain = _run(model, list(packs(probe[-3:], size=0)), sites, packed=False)
    try:
        packed = _run(model, list(packs(probe, 2 * PACK_TOKENS)), sites, packed=True)[:, -3:]
    except (ValueError, RuntimeError, TypeError):
        return False
    tolerance = max(1e-4, 4 * torch.finfo(model.bridge.original_model.dtype).eps)
    error = np.linalg.norm(packed - plain, axis=-1)
    return bool(np.all(error <= tolerance * np.linalg.norm(plain, axis=-1)))


def last_token_activations(
    model: LanguageModel, prompts: Sequence[Prompt], sites: Sequence[Site], batch_size: int
) -> np.ndarray:
    """[site, prompt, d_model]. Neighbouring prompts that begin alike share that work."""
    packed = packing_is_exact(model, prompts, sites)
    rows = list(packs(prompts, PACK_TOKENS if packed else 0))
    at_once = max(1, batch_size // max(len(pack.tokens) for pack in rows))
    out = np.empty((len(sites), len(prompts), model.info.d_model), dtype=np.float32)
    done = 0
    for start in progress(range(0, len(rows), at_once), "Word activations"):
        found = _run(model, rows[start : start + at_once], sites, packed)
        out[:, done : done + found.shape[1]] = found
        done += found.shape[1]
    if not np.isfinite(out).all():
        raise HipaceError("The model's activations overflowed. Run it with dtype float32.")
    return out


def word_activations(
    model: LanguageModel,
    words: Sequence[str],
    templates: Sequence[str],
    sites: Sequence[Site],
    batch_size: int,
) -> np.ndarray:
    """[site, template, word, d_model], at each word's last token. The sites agree on BOS.

    Text after the word cannot reach that token in a causal model, so it is not run.
    """
    start = model.tokenizer.start(sites[0].bos)
    texts = [template.partition("{}")[0] + word for template in templates for word in words]
    prompts = [start + ids for ids in model.tokenizer.encode(texts)]
    found = last_token_activations(model, prompts, sites, batch_size)
    return found.reshape(len(sites), len(templates), len(words), -1)
