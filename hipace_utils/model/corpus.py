"""The text that dictionaries are trained and checked on, as a stream of token contexts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import numpy as np

from hipace_utils import lock
from hipace_utils.cache import cached
from hipace_utils.errors import HipaceError
from hipace_utils.families import wordnet
from hipace_utils.keys import digest, file_digest
from hipace_utils.model.info import Site, downloading
from hipace_utils.model.tokenizer import Tokenizer
from hipace_utils.progress import progress
from hipace_utils.settings import Runtime, Settings

_LONGEST_PIECE = 20_000
_TEXT_SUFFIXES = (".txt", ".text", ".md")


@dataclass(frozen=True)
class Corpus:
    """WordNet's glosses (`source` unset), a UTF-8 text file, or `DATA/SET[:CONFIG]` on the Hub."""

    source: str | None = None

    def __post_init__(self) -> None:
        path = Path(self.source or "")
        names_a_file = path.suffix.lower() in _TEXT_SUFFIXES or path.is_absolute()
        if self.source and names_a_file and not path.exists():
            raise HipaceError(f"The corpus file {self.source} does not exist.")

    @property
    def _file(self) -> Path | None:
        return Path(self.source) if self.source and Path(self.source).is_file() else None

    @property
    def label(self) -> str:
        if self.source is None:
            return "WordNet's glosses"
        return Path(self.source).name if Path(self.source).exists() else self.source

    @cached_property
    def key(self) -> object:
        content = file_digest(self._file) if self._file else self.source
        if self.source and Path(self.source).is_dir():
            files = sorted(path for path in Path(self.source).rglob("*") if path.is_file())
            content = digest([file_digest(file) for file in files])
        return [content, lock.section("corpus")]

    def pieces(self) -> Iterator[str]:
        if self.source is None:
            glosses = wordnet.glosses()
            order = np.random.default_rng(lock.section("corpus")["order_seed"])
            yield from (f"{glosses[i]}\n" for i in order.permutation(len(glosses)))
        elif self._file:
            yield from _lines(self._file)
        else:
            yield from _rows(self.source)

    def contexts(self, tokenizer: Tokenizer, bos: bool, held_out: bool) -> Iterator[list[int]]:
        """The held-out contexts, or those for training. Every tenth early context is held out."""
        rules = lock.section("corpus")
        start = tokenizer.start(bos)
        length = rules["context"] - len(start)
        # A tenth more than the held-out tokens asked for, since outliers are dropped later.
        reserved = 11 * rules["held_out_tokens"] // length
        pieces = self.pieces()
        pending: list[int] = []
        count = 0
        while batch := list(islice(pieces, 256)):
            pending += [token for ids in tokenizer.encode(batch) for token in ids]
            whole = len(pending) - len(pending) % length
            for first in range(0, whole, length):
                if held_out and count >= reserved:
                    return
                if held_out == (count < reserved and count % 10 == 0):
                    yield start + pending[first : first + length]
                count += 1
            del pending[:whole]


def _lines(file: Path) -> Iterator[str]:
    try:
        with file.open(encoding="utf-8-sig") as text:
            while line := text.readline(_LONGEST_PIECE):
                yield line
    except UnicodeDecodeError:
        raise HipaceError(f"{file} is not UTF-8 text. Save it as UTF-8 and run again.") from None


def _rows(source: str) -> Iterator[str]:
    from datasets import load_dataset

    name, _, config = source.partition(":")
    with downloading(f"The data set {name}"):
        try:
            rows = load_dataset(name, config or None, split="train", streaming=True)
        except ValueError as error:
            raise HipaceError(f"Cannot read the data set {source}: {error}") from None
        for row in rows:
            if "text" not in row:
                raise HipaceError(
                    f"The data set {source} has no `text` column, only: {', '.join(row)}."
                )
            yield f"{row['text'] or ''}\n"


FEWEST_TOKENS = 100
_QUICK_TOKENS = 2000


@dataclass(frozen=True)
class Sample:
    """`activations` is [token, d_model]."""

    key: str
    activations: np.ndarray


def held_out_tokens(settings: Settings) -> int:
    return _QUICK_TOKENS if settings.quick else int(lock.section("corpus")["held_out_tokens"])


@cached(version=1, each=True)
def _samples(
    sites: Sequence[Site], corpus: Corpus, tokens: int, held_out: bool, runtime: Runtime
) -> list[np.ndarray]:
    """Up to `tokens` activations at each site. Without `held_out`, training text follows."""
    from hipace_utils.model.loading import corpus_activations, load_model

    model = load_model(sites[0].model, runtime)
    parts = (True,) if held_out else (True, False)
    contexts = chain(*(corpus.contexts(model.tokenizer, sites[0].bos, part) for part in parts))
    found = [np.empty((tokens, model.info.d_model), dtype=np.float32) for _ in sites]
    counts = [0] * len(sites)
    with progress(None, "Held-out activations", tokens) as bar:
        for batch in corpus_activations(model, contexts, sites, runtime.batch_size):
            for index, rows in enumerate(batch):
                kept = rows[: tokens - counts[index]].cpu().numpy()
                found[index][counts[index] : counts[index] + len(kept)] = kept
                counts[index] += len(kept)
            bar.update(min(counts) - bar.n)
            if bar.n == tokens:
                break
    if min(counts) < FEWEST_TOKENS:
        raise HipaceError(
            f"The corpus {corpus.label} is too short: a tenth of it is held out, which gives "
            f"{min(counts)} tokens where {FEWEST_TOKENS} are needed. Use at least 1,000 tokens."
        )
    return [rows[:count] for rows, count in zip(found, counts, strict=True)]


def samples(sites: Sequence[Site], settings: Settings, at_least: int = 0) -> list[Sample]:
    """Each site's held-out activations, from one pass.

    A control dictionary may need more rows than are held out; `at_least` adds other text for it.
    """
    usual = held_out_tokens(settings)
    tokens = max(usual, at_least)
    inputs = Corpus(settings.corpus), tokens, tokens == usual, settings.runtime
    found = _samples(sites, *inputs)
    return [Sample(digest([site, inputs]), rows) for site, rows in zip(sites, found, strict=True)]
