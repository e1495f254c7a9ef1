"""`hipace train`: train dictionaries and save them in SAELens format."""

from collections.abc import Sequence
from pathlib import Path

from hipace_utils.errors import HipaceError
from hipace_utils.model.corpus import samples
from hipace_utils.model.info import Site, model_info
from hipace_utils.saes.local import trained_dictionaries
from hipace_utils.saes.locating import FILES, health
from hipace_utils.saes.recipe import Recipe
from hipace_utils.settings import Settings, validated


def main(out: Path, hooks: Sequence[str], overwrite: bool, **options: str) -> None:
    recipe = validated(Recipe, {k: v for k, v in options.items() if k in Recipe.model_fields})
    settings = validated(
        Settings, {k: v for k, v in options.items() if k not in Recipe.model_fields}
    )
    model = model_info(settings.model)
    sites = [
        Site(model, hook) for hook in dict.fromkeys(hooks or [model.hook(model.n_layers // 2)])
    ]
    for site in sites:
        if not overwrite and any((out / site.hook / name).exists() for name in FILES):
            raise HipaceError(
                f"{out / site.hook} already holds a dictionary. Choose another --out, or pass "
                "--overwrite to replace it."
            )
    out.mkdir(parents=True, exist_ok=True)
    dictionaries = trained_dictionaries([(site, recipe) for site in sites], settings)
    samples(sites, settings)
    for dictionary in dictionaries:
        dictionary.save(out / dictionary.site.hook)
        fit = health(dictionary, settings)
        print(
            f"{out / dictionary.site.hook}: FVU {fit.fvu:.3f}, L0 {fit.l0:.1f}, "
            f"{fit.dead:.1%} dead on {fit.tokens:,} held-out tokens"
        )
