"""The commands that need no notebook: audit, compare, sweep, train and cache."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hipace_utils
from hipace_utils.errors import HipaceError, unknown
from hipace_utils.outputs import Outputs
from hipace_utils.saes.recipe import Recipe
from hipace_utils.settings import Settings, validated


def audit(sae: str, out: Path, **options: Any) -> None:
    print(hipace_utils.audit(sae, out, **options))
    print(f"Report: {out / 'report.html'}")


def compare(folders: Sequence[Path], out: Path) -> None:
    print(hipace_utils.compare(folders, out))
    print(f"Comparison: {out / 'comparison.html'}")


def sweep(grid: Path, out: Path, scheduler: str | None, **options: str) -> None:
    from hipace_utils.auditing.sweep import run_sweep

    run_sweep(grid, out, scheduler, options)


def train(out: Path, hooks: Sequence[str], overwrite: bool, **options: str) -> None:
    from hipace_utils.model.corpus import samples
    from hipace_utils.model.info import Site, model_info
    from hipace_utils.saes.health import health
    from hipace_utils.saes.local import trained_dictionaries
    from hipace_utils.saes.locating import SAE_FILES

    recipe = validated(Recipe, {k: options.pop(k) for k in Recipe.model_fields if k in options})
    settings = validated(Settings, {**options, "corpus": options["train_corpus"]})
    model = model_info(settings.model)
    sites = list(dict.fromkeys(Site(model, h) for h in hooks or [model.hook(model.n_layers // 2)]))
    for site in sites:
        if not overwrite and (out / site.hook / "cfg.json").exists():
            raise HipaceError(
                f"{out / site.hook} already holds a dictionary. Choose another --out, or pass "
                "--overwrite to replace it."
            )
    folders = [Outputs(out / site.hook, SAE_FILES, [settings.corpus], overwrite) for site in sites]
    dictionaries = trained_dictionaries([(site, recipe) for site in sites], settings)
    for folder, dictionary in zip(folders, dictionaries, strict=True):
        folder.replace(dictionary.files())
    samples(sites, settings)
    for folder, dictionary in zip(folders, dictionaries, strict=True):
        fit = health(dictionary, settings)
        print(
            f"{folder.folder}: FVU {fit.fvu:.3f}, L0 {fit.l0:.1f}, "
            f"{fit.dead:.1%} dead on {fit.tokens:,} held-out tokens"
        )


def cache(action: str, steps: Sequence[str]) -> None:
    from hipace_utils.cache import contents, remove, root

    held = contents()
    for step in steps:
        if step not in held:
            raise unknown("cached step", step, held)
    print(f"Cache: {root()}")
    total = 0.0
    for step in dict.fromkeys(steps or held):
        size = sum(file.stat().st_size for files in held[step].values() for file in files) / 1e6
        total += size
        print(f"  {step:<16}{len(held[step]):>6} entries{size:>10.1f} MB")
        for entry, files in held[step].items():
            if action == "clear" and not remove(entry, files):
                print(f"  kept {entry.name}, which another run is writing")
    print(f"{'Cleared' if action == 'clear' else 'Total'}: {total:.1f} MB")
    print("Downloaded models are in Hugging Face's own cache; see `hf cache ls`.")
