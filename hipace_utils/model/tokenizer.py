"""A model's files and its tokenizer. Token ids are always built explicitly, BOS included."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from hipace_utils.errors import HipaceError
from hipace_utils.model.info import ModelInfo, paper_model, snapshot

_TEXT_FILES = ["config.json", "token*", "*_token*.json", "vocab.*", "merges.txt", "spiece.model"]


def model_folder(info: ModelInfo, weights: bool) -> Path:
    """The folder with the model's tokenizer and, if asked, its weights."""
    if Path(info.name).is_absolute():
        return Path(info.name)
    size = "375 MB" if info == paper_model() else None
    if not weights:
        return snapshot(info.name, _TEXT_FILES, info.revision, size)
    folder = snapshot(info.name, [*_TEXT_FILES, "model*.safetensors*"], info.revision, size)
    if any(folder.glob("*.safetensors")):
        return folder
    return snapshot(info.name, ["pytorch_model*"], info.revision, size)


class Tokenizer:
    def __init__(self, info: ModelInfo) -> None:
        from transformers import AutoTokenizer

        self.label = info.label
        folder = model_folder(info, weights=False)
        self._inner: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Token ids with nothing added. Text that spells a special token stays text."""
        encoded = self._inner(
            list(texts),
            add_special_tokens=False,
            split_special_tokens=True,
            return_attention_mask=False,
            verbose=False,
        )
        ids: list[list[int]] = encoded["input_ids"]
        return ids

    def decode(self, token: int) -> str:
        return str(self._inner.decode([token]))

    def is_one_token(self, word: str) -> bool:
        return len(self.encode([f" {word}"])[0]) == 1

    def start(self, bos: bool) -> list[int]:
        """The ids that open a text."""
        if bos and self._inner.bos_token_id is None:
            raise HipaceError(f"The SAE was trained with a BOS token, but {self.label} has none.")
        return [self._inner.bos_token_id] if bos else []


load_tokenizer = cache(Tokenizer)
