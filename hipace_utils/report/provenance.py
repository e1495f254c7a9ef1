"""Which model and dictionaries a page used, in words and for its results file."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from hipace_utils.lock import lock_hash
from hipace_utils.model.corpus import Corpus
from hipace_utils.model.info import RESIDUAL, paper_model
from hipace_utils.report.display import literal, say
from hipace_utils.saes.dictionary import Dictionary
from hipace_utils.saes.health import health
from hipace_utils.saes.locating import NAMED
from hipace_utils.settings import Settings

_LOCKED = {"estimator", "hook", "prepend_bos", "families", "templates", "corpus", "dtype"}
_TRAINING = {"train_corpus", "dictionary_seed"}


def provenance(dictionaries: Sequence[Dictionary]) -> dict[str, Any]:
    model = dictionaries[0].site.model
    return {
        "model": model.label,
        "model_revision": model.revision,
        "dictionary": dictionaries[0].name,
        "dictionary_hash": {dictionary.site.hook: dictionary.id for dictionary in dictionaries},
        "lock_hash": lock_hash(),
    }


def departures(settings: Settings, dictionary: Dictionary) -> list[str]:
    """The settings that differ from the lock, which makes a holdout score exploratory."""
    changed = [*settings.model_dump(include=_LOCKED | _TRAINING, exclude_defaults=True)]
    changed += ["model"] * (dictionary.site.model != paper_model())
    changed += ["dictionary"] * (settings.dictionary not in NAMED)
    return changed + ["preset"] * settings.quick


def declare(chapter: Any, dictionaries: Sequence[Dictionary]) -> None:
    """Record the run's model and dictionaries in the chapter's results, and tell the reader."""
    first, settings = dictionaries[0], chapter.settings
    changed = departures(settings, first)
    chapter.provenance.update(provenance(dictionaries))
    chapter.exploratory = bool(changed)
    chapter.tests_paper = first.site.model == paper_model() and first.site.hook.endswith(RESIDUAL)
    origin = {
        "local": f"TopK SAEs that we trained on {Corpus(settings.train_corpus).label} (`local`). "
        "They are not the paper's, and nothing here is a verdict on the paper's",
        "eleuther": "EleutherAI's public SAEs (`eleuther`), which are probably the paper's",
    }.get(settings.dictionary, literal(first.name))
    status = (
        f" This run departs from the locked protocol in {', '.join(f'`{n}`' for n in changed)}, "
        "so its holdout scores are **exploratory**."
        if changed
        else ""
    )
    say(
        f"**Model:** {literal(first.site.model.label)}. **Dictionary:** {origin}. The paper names "
        f"its estimators without defining them, so ours are a reconstruction.{status}"
    )


def health_table(dictionaries: Sequence[Dictionary], settings: Settings) -> pd.DataFrame:
    """Each dictionary's size, and its fit on held-out text."""
    measured = [(dictionary, health(dictionary, settings)) for dictionary in dictionaries]
    return pd.DataFrame(
        {
            "hook": dictionary.site.hook,
            "latents": f"{dictionary.width:,}",
            "active a token (L0)": f"{fit.l0:.1f}",
            "unexplained variance (FVU)": f"{fit.fvu:.3f}",
            "dead latents": f"{fit.dead:.1%}",
        }
        for dictionary, fit in measured
    )
