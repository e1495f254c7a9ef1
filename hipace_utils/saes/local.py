"""Local dictionaries: trained on first use, with one pass of the model for all their hooks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING

from hipace_utils import lock
from hipace_utils.cache import cached
from hipace_utils.errors import HipaceError
from hipace_utils.model.corpus import Corpus, capture
from hipace_utils.model.info import Site
from hipace_utils.progress import announce
from hipace_utils.saes.dictionary import Dictionary, open_stored, store
from hipace_utils.saes.recipe import Recipe
from hipace_utils.settings import Runtime, Settings

if TYPE_CHECKING:
    from hipace_utils.saes.training import ScratchActivations

Job = tuple[Site, Recipe]


def capture_training_data(
    sites: Sequence[Site], tokens: int, corpus: Corpus, runtime: Runtime, files: ExitStack
) -> "list[ScratchActivations]":
    """Up to `tokens` activations at each site, in scratch files that `files` will close."""
    from hipace_utils.saes.training import ScratchActivations

    stores = [files.enter_context(closing(ScratchActivations(site.width))) for site in sites]
    for batch in capture(sites, corpus, runtime, tokens):
        for scratch, rows in zip(stores, batch, strict=True):
            scratch.append(rows.values)
    if (found := min(scratch.rows for scratch in stores)) < tokens:
        announce(f"The corpus ends after {found:,} training tokens, of {tokens:,} asked for.")
    return stores


@cached(version=[1, lock.section("recipe")], each=True)
def _dictionaries(jobs: list[Job], corpus: Corpus, runtime: Runtime) -> Iterator[object]:
    from hipace_utils.hardware import pick_device
    from hipace_utils.saes.training import train

    sites = list(dict.fromkeys(site for site, _ in jobs))
    with ExitStack() as files:
        stores = capture_training_data(sites, jobs[0][1].tokens, corpus, runtime, files)
        data = dict(zip(sites, stores, strict=True))
        for index, (site, recipe) in enumerate(jobs):
            if data[site].rows < recipe.width:
                raise HipaceError(
                    f"{corpus.label} gives {data[site].rows:,} training tokens, fewer than the "
                    f"{recipe.width:,} latents. Use more text or a smaller width."
                )
            sae = train(data[site], recipe, pick_device(runtime.device), f"Training {site.hook}")
            for name, value in {
                "model_name": site.model.name,
                "model_revision": site.model.revision,
                "hook_name": site.hook,
                "prepend_bos": False,
                "dataset_path": corpus.label,
                "trained_as": recipe.architecture,
                "recipe": {**recipe.model_dump(), "tokens": data[site].rows},
            }.items():
                sae.cfg.metadata[name] = value
            if all(later != site for later, _ in jobs[index + 1 :]):
                data[site].close()
            yield partial(store, sae, site)


def trained_dictionaries(jobs: Sequence[Job], settings: Settings) -> list[Dictionary]:
    """One dictionary for each site and recipe. The jobs share a model and a number of tokens."""
    folders = _dictionaries(jobs, Corpus(settings.train_corpus), settings.runtime)
    return [open_stored(folder, "local") for folder in folders]
