"""Activations on running text, for training and checking dictionaries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hipace_utils import lock
from hipace_utils.cache import cached
from hipace_utils.errors import HipaceError
from hipace_utils.keys import digest
from hipace_utils.model.info import Site
from hipace_utils.model.text import Corpus as Corpus
from hipace_utils.model.tokenizer import load_tokenizer
from hipace_utils.progress import progress
from hipace_utils.settings import Runtime, Settings

if TYPE_CHECKING:
    from torch import Tensor

    from hipace_utils.model.network import LanguageModel

TOLERANCE = 0.01
FEWEST_TOKENS = 100
_QUICK_TOKENS = 2000
_SHOWN_BEFORE, _SHOWN_AFTER = 12, 6


class Rows(NamedTuple):
    """A batch's activations [token, width], and where they are in its `contexts`, flattened."""

    values: "Tensor"
    places: "Tensor"
    contexts: list[list[int]]


def ordinary_tokens(activations: "Tensor") -> "Tensor":
    """Which of [context, position] to keep: first tokens and huge norms swamp the variance."""
    norms = activations.norm(dim=-1)
    limit = lock.section("corpus")["outlier_factor"] * norms.median(-1, keepdim=True).values
    keep = norms <= limit
    keep[:, 0] = False
    return keep


def relative_error(rounded: "Tensor", exact: "Tensor") -> float:
    """The size of the difference against the size of `exact`, over the tokens that are kept."""
    keep = ordinary_tokens(exact)
    return float((rounded - exact)[keep].norm() / exact[keep].norm())


def _products(model: "LanguageModel", ids: "Tensor") -> Any:
    """bfloat16 products, if the hardware has them and every layer stays within 1% of float32."""
    from hipace_utils.hardware import FastProducts, has_bfloat16

    if not has_bfloat16(model.device) or model.dtype.itemsize != 4:
        return model.exact
    sites = [Site(model.info, model.info.hook(layer)) for layer in range(model.info.n_layers)]
    products = FastProducts(rounded=True)
    pairs = zip(model.capture(ids, sites, products), model.capture(ids, sites), strict=True)
    return products if all(relative_error(*pair) < TOLERANCE for pair in pairs) else model.exact


def capture(
    sites: Sequence[Site], corpus: Corpus, runtime: Runtime, tokens: int, held_out: bool = False
) -> Iterator[list[Rows]]:
    """Every site's ordinary tokens, a batch at a time, until each has `tokens` or the text ends."""
    import torch

    from hipace_utils.model.loading import load_model

    model = load_model(sites[0].model, runtime)
    contexts = corpus.contexts(model.tokenizer, sites[0].bos, held_out)
    at_once = max(1, runtime.batch_size // lock.section("corpus")["context"])
    markers = torch.tensor(list(model.tokenizer.markers))
    left, products = np.full(len(sites), tokens), None
    with progress(None, f"{'Held-out' if held_out else 'Corpus'} activations", tokens) as bar:
        while left.any() and (batch := list(islice(contexts, at_once))):
            ids = torch.tensor(batch)
            products = products or _products(model, ids[:4])
            found = []
            for values, wanted in zip(model.capture(ids, sites, products), left, strict=True):
                if not values.isfinite().all():
                    raise HipaceError(f"{model.info.label}'s activations are not all finite.")
                keep = ordinary_tokens(values).cpu() & ~torch.isin(ids, markers)
                places = keep.flatten().nonzero()[:wanted, 0]
                found.append(Rows(values.flatten(0, 1)[places], places, batch))
            left -= [len(rows.places) for rows in found]
            bar.update(tokens - int(left.max()) - bar.n)
            yield found


@dataclass(frozen=True)
class Sample:
    """`activations` is [token, width]. `pieces[places[row]]` is the text of a row's token."""

    key: str
    activations: np.ndarray
    places: np.ndarray
    pieces: np.ndarray

    def context(self, row: int) -> tuple[str, str, str]:
        """A held-out row's token, between the text before and after it."""
        context, at = divmod(self.places[row], self.pieces.shape[1])
        pieces = self.pieces[context].tolist()
        before, after = pieces[:at][-_SHOWN_BEFORE:], pieces[at + 1 :][:_SHOWN_AFTER]
        return "".join(before), pieces[at], "".join(after)


def held_out_tokens(settings: Settings) -> int:
    return _QUICK_TOKENS if settings.quick else int(lock.section("corpus")["held_out_tokens"])


@cached(version=2, each=True)
def _samples(
    sites: Sequence[Site], corpus: Corpus, runtime: Runtime, tokens: int, held_out: bool
) -> Iterator[dict[str, np.ndarray]]:
    batches = [
        [rows._replace(values=rows.values.cpu()) for rows in batch]
        for batch in capture(sites, corpus, runtime, tokens, held_out)
    ]
    tokenizer, length = load_tokenizer(sites[0].model), lock.section("corpus")["context"]
    contexts = [ids for batch in batches for ids in batch[0].contexts]
    pieces = np.array([tokenizer.pieces(ids) for ids in contexts if held_out], dtype=str)
    for index, site in enumerate(sites):
        values, places, first = [np.empty((0, site.width), np.float32)], [], 0
        for rows in (batch[index] for batch in batches):
            values.append(rows.values.numpy())
            places += (first + rows.places).tolist()
            first += len(rows.contexts) * length
        yield {"activations": np.concatenate(values), "places": np.array(places), "pieces": pieces}


def samples(sites: Sequence[Site], settings: Settings, at_least: int = 0) -> list[Sample]:
    """Each site's held-out activations, from one pass.

    A control dictionary may need more rows than are held out; `at_least` adds other text for it.
    """
    corpus, runtime = Corpus(settings.corpus), settings.runtime
    tokens = max(held_out_tokens(settings), at_least)
    # A full run reads all the held-out text, a tenth more than it needs, for any `at_least`.
    most = lock.section("corpus")["held_out_tokens"] * 11 // 10
    found = _samples(sites, corpus, runtime, min(tokens, most) if settings.quick else most, True)
    for site, stored in zip(sites, found, strict=True):
        rows = stored["activations"][:tokens]
        if len(rows) < FEWEST_TOKENS:
            raise HipaceError(
                f"The corpus {corpus.label} is too short: a tenth of it is held out, which gives "
                f"{len(rows)} tokens where {FEWEST_TOKENS} are needed. Use at least 1,000 tokens."
            )
        if tokens > max(len(rows), held_out_tokens(settings)):
            (more,) = _samples([site], corpus, runtime, tokens - len(rows), False)
            rows = np.concatenate([rows, more["activations"]])
        stored |= {"activations": rows, "key": digest([site, corpus, runtime, tokens])}
    return [Sample(**stored) for stored in found]
