"""The text that dictionaries are trained and checked on, as a stream of token contexts."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np

from hipace_utils import lock
from hipace_utils.errors import HipaceError
from hipace_utils.families import wordnet
from hipace_utils.keys import digest, file_digest
from hipace_utils.model.hub import downloading, reason
from hipace_utils.model.tokenizer import Tokenizer
from hipace_utils.outputs import expanded

# A long text is cut before a space, so that no word or marker is split.
_PIECE = re.compile(r".{1,20000}(?= |\Z)|.{1,20000}", re.DOTALL)
_COMPRESSED = r"\.(gz|gzip|bz2|xz|lzma|zst|zstd|lz4|zip)$"
_TEXT = {"path": "text", "keep_linebreaks": True}
_CSV = {"path": "csv", "converters": {"text": str}, "na_filter": False}
_READERS: dict[str, dict[str, Any]] = {
    **dict.fromkeys([".txt", ".text", ".md"], _TEXT),
    **{suffix: {"path": "json"} for suffix in (".jsonl", ".ndjson", ".json")},
    ".csv": _CSV,
    ".tsv": _CSV | {"sep": "\t"},
    ".parquet": {"path": "parquet"},
    ".arrow": {"path": "arrow"},
}


def _stream(*args: Any, **options: Any) -> Iterator[dict[str, Any]]:
    """A data set's rows. Left alone, `datasets` reports each read online and logs each error."""
    import datasets

    with (
        patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
        patch.object(logging.getLogger("datasets"), "handlers", [logging.NullHandler()]),
    ):
        yield from datasets.load_dataset(*args, split="train", streaming=True, **options)


@dataclass(frozen=True)
class Corpus:
    """WordNet's glosses (`source` unset), a file, a folder, or `DATA/SET[:CONFIG]` on the Hub."""

    source: str | None = None

    def __post_init__(self) -> None:
        if self._path.is_file():
            if not self._path.stat().st_size:
                raise HipaceError(f"The corpus file {self.source} is empty.")
            if self._suffix not in _READERS and re.search(_COMPRESSED, self._path.name.lower()):
                raise HipaceError(
                    f"The name {self.label} does not say what is compressed. Rename it, as in "
                    f"corpus.txt{self._path.suffix} or corpus.jsonl{self._path.suffix}."
                )
        elif not self._path.exists() and (self._suffix in _READERS or self._path.is_absolute()):
            raise HipaceError(f"The corpus file {self.source} does not exist.")

    @property
    def _path(self) -> Path:
        return expanded(self.source or "")

    @property
    def _suffix(self) -> str:
        return Path(re.sub(_COMPRESSED, "", self._path.name.lower())).suffix

    @property
    def label(self) -> str:
        if self.source is None:
            return "WordNet's glosses"
        return self._path.name if self._path.exists() else self.source

    @cached_property
    def key(self) -> object:
        content = self.source
        if self.source and self._path.exists():
            files = sorted(filter(Path.is_file, [self._path, *self._path.rglob("*")]))
            content = digest([(file.suffixes, file_digest(file)) for file in files])
        return [content, lock.section("corpus")]

    def _rows(self, source: str) -> Iterator[dict[str, Any]]:
        if self._path.is_file():
            with TemporaryDirectory() as folder:  # `datasets` reads a name as a pattern or a URL
                link = Path(folder, "corpus" + "".join(self._path.suffixes[-2:]).lower())
                link.symlink_to(self._path.absolute())
                yield from _stream(**_READERS.get(self._suffix, _TEXT), data_files=str(link))
        elif self._path.is_dir():
            yield from _stream(str(self._path.absolute()))
        else:
            name, _, config = source.partition(":")
            with downloading(f"The data set {name}"):
                yield from _stream(name, config or None)

    def pieces(self) -> Iterator[str]:
        """Each line of a text file, or each row's `text`, ending in a line break."""
        if self.source is None:
            glosses = wordnet.glosses()
            order = np.random.default_rng(lock.section("corpus")["order_seed"])
            yield from (f"{glosses[i]}\n" for i in order.permutation(len(glosses)))
            return
        try:
            for number, row in enumerate(self._rows(self.source), 1):
                if "__index_level_0__" in row and self._suffix in (".csv", ".tsv"):
                    raise ValueError("rows have more fields than the header; check its commas")
                if "text" not in row:
                    raise ValueError(f"it has no `text` column, only: {', '.join(row)}")
                if not isinstance(row["text"], str if self._suffix in _READERS else str | None):
                    raise ValueError(f"`text` in row {number} is missing or is not a string")
                yield (row["text"] or "").removeprefix("\ufeff").removesuffix("\n") + "\n"
        except HipaceError:
            raise
        except UnicodeError:
            raise HipaceError(f"{self.source} is not UTF-8 text. Save it as UTF-8.") from None
        except Exception as error:
            raise HipaceError(f"Cannot read the corpus {self.source}: {reason(error)}.") from None

    def contexts(self, tokenizer: Tokenizer, bos: bool, held_out: bool) -> Iterator[list[int]]:
        """The held-out contexts, or those for training. Every tenth early context is held out."""
        rules = lock.section("corpus")
        start = tokenizer.start(bos)
        length = rules["context"] - len(start)
        # A tenth more than the held-out tokens asked for, since outliers are dropped later.
        reserved = 11 * rules["held_out_tokens"] // length
        parts = (piece[0] for text in self.pieces() for piece in _PIECE.finditer(text))
        pending: list[int] = []
        count = 0
        while batch := list(islice(parts, 256)):
            pending += [token for ids in tokenizer.encode(batch, markers=True) for token in ids]
            whole = len(pending) - len(pending) % length
            for first in range(0, whole, length):
                if held_out and count >= reserved:
                    return
                if held_out == (count < reserved and count % 10 == 0):
                    yield start + pending[first : first + length]
                count += 1
            del pending[:whole]
