"""The families and templates that a run's settings name."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from hipace_utils import lock
from hipace_utils.cache import cached
from hipace_utils.families.family import Family, Omission, vocabulary
from hipace_utils.families.files import read_families, read_templates
from hipace_utils.families.wordnet import Selection, select
from hipace_utils.model.info import ModelInfo, paper_model
from hipace_utils.model.tokenizer import load_tokenizer
from hipace_utils.settings import Settings

_QUICK_FAMILIES = 20


@cached(version=[1, lock.section("selection")])
def _selection(model: ModelInfo, pos: str) -> dict[str, Any]:
    reserved = vocabulary(wordnet_selection(model).families) if pos == "v" else []
    return asdict(select(load_tokenizer(model).is_one_token, pos, reserved))


def wordnet_selection(model: ModelInfo, pos: str = "n") -> Selection:
    """The selection rules applied with a model's tokenizer. Verbs avoid the nouns' words."""
    found = _selection(model, pos)
    return Selection(
        [Family(f["parent"], tuple(f["children"]), f["split"]) for f in found["families"]],
        found["screened"],
        [Omission(**omission) for omission in found["dropped"]],
    )


def wordnet_families(model: ModelInfo, pos: str = "n") -> list[Family]:
    """The lock's nouns or verbs for the paper's model, and a fresh selection for another."""
    if model != paper_model():
        return wordnet_selection(model, pos).families
    return [
        Family(parent, tuple(children), split)
        for split, families in lock.section(f"{'noun' if pos == 'n' else 'verb'}_families").items()
        for parent, children in families.items()
    ]


def chosen_families(model: ModelInfo, settings: Settings) -> list[Family]:
    """A user's file, or the paper's nouns. A quick run keeps the first few of each split."""
    if settings.families not in (None, "wordnet"):
        return read_families(Path(settings.families))[0]
    families = wordnet_families(model)
    return [
        family
        for split in dict.fromkeys(family.split for family in families)
        for family in [f for f in families if f.split == split][
            : _QUICK_FAMILIES if settings.quick else None
        ]
    ]


def chosen_templates(settings: Settings) -> list[str]:
    if settings.templates:
        return read_templates(settings.templates)[0]
    return list(lock.section("noun_templates"))
