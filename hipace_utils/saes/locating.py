"""From the name of an SAE to the folder that holds it, without loading anything."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from hipace_utils import lock
from hipace_utils.cache import cached
from hipace_utils.errors import HipaceError
from hipace_utils.keys import file_digest
from hipace_utils.model.corpus import samples
from hipace_utils.model.info import MLP, RESIDUAL, Site, model_info, parse_hook, snapshot
from hipace_utils.saes.dictionary import WEIGHTS, Dictionary, open_stored, store
from hipace_utils.saes.health import checked
from hipace_utils.saes.local import trained_dictionaries
from hipace_utils.saes.recipe import local_recipe
from hipace_utils.settings import PAPER_LAYERS, Settings

SPARSIFY_WEIGHTS = "sae.safetensors"
FILES = ("cfg.json", WEIGHTS, SPARSIFY_WEIGHTS)


def _holds_sae(folder: Path) -> bool:
    return (folder / FILES[0]).is_file() and any((folder / name).is_file() for name in FILES[1:])


def _only_sae(folder: Path, name: str, hook: str | None) -> Path:
    if _holds_sae(folder):
        return folder
    inner = sorted(filter(_holds_sae, folder.glob("*/")))
    inner = [path for path in inner if path.name == hook] or inner
    if len(inner) == 1:
        return inner[0]
    if inner:
        names = ", ".join(path.name for path in inner)
        raise HipaceError(f"{name} holds several SAEs. Name one of its folders: {names}.")
    raise HipaceError(
        f"{name} holds no SAE: it needs cfg.json beside {WEIGHTS} (SAELens) or {SPARSIFY_WEIGHTS} "
        "(sparsify). Pickled weights are not read."
    )


def _from_hub(
    repository: str, folder: str, revision: str | None = None, size: str | None = None
) -> Path:
    files = ["config.json", *(f"{folder}/{name}".lstrip("/") for name in FILES)]
    found = snapshot(repository, files, revision, size) / folder
    return _only_sae(found, f"{repository}:{folder}", None)


def locate(source: str, hook: str | None = None) -> Path | tuple[str, str]:
    """The folder of a local or Hub SAE, or the release and id of one in SAELens's registry."""
    path = Path(source).expanduser().absolute()
    if path.exists():
        return _only_sae(path.parent if path.name in FILES else path, source, hook)
    if found := re.fullmatch(r"([\w.-]+/[\w.-]+):(.*)", source):
        return _from_hub(found[1], found[2].strip("/"))
    if found := re.fullmatch(r"([\w.-]{2,}):(.+)", source):
        return found[1], found[2]
    raise HipaceError(
        f"Unknown dictionary {source!r}: there is no such folder. Use local, eleuther, a folder in "
        "SAELens or sparsify format, RELEASE:ID or OWNER/REPO:FOLDER."
    )


def eleuther_folder(site: Site) -> Path:
    """EleutherAI's public SAE for a site."""
    releases = lock.section("public_dictionaries")
    layer, kind = parse_hook(site.hook)
    release = releases.get(site.model.name)
    if release is None or kind not in release["hooks"]:
        offers = "; ".join(f"{model} ({', '.join(r['hooks'])})" for model, r in releases.items())
        raise HipaceError(f"The eleuther dictionaries cover only {offers}. Use local instead.")
    folder = f"layers.{layer}" + (".mlp" if kind == MLP else "")
    return _from_hub(release["repository"], folder, release["revision"], release["size"])


NAMED = ("local", "eleuther")


def _imported(
    name: str, key: object, read: Callable[[ModuleType], Any], settings: Settings
) -> Dictionary:
    """A foreign SAE, converted once, so that later runs need not import SAELens to open it."""

    @cached(version=1)
    def imported(key: object, model: object, hook: str | None) -> Any:
        from hipace_utils.saes import loading

        sae = read(loading)
        return partial(store, sae, loading.site_of(sae, settings.model, hook))

    model = settings.model and model_info(settings.model)
    return open_stored(imported(key, model, settings.hook), name)


def _from_folder(name: str, folder: Path, settings: Settings) -> Dictionary:
    files = [folder.parent / "config.json", *(folder / file for file in FILES)]
    key = [folder.name, *(file_digest(file) for file in files if file.is_file())]
    return _imported(name, key, lambda loading: loading.from_folder(folder), settings)


def load_dictionary(source: Any, settings: Settings) -> Dictionary:
    """An SAE in a folder, on the Hub, in SAELens's registry or in memory. It is not yet checked."""
    if not isinstance(source, str | Path):
        from hipace_utils.saes.loading import from_object

        sae = from_object(source)
        key = [repr(sae.cfg), {name: value.numpy() for name, value in sae.state_dict().items()}]
        return _imported("SAE in memory", key, lambda _: sae, settings)
    found = locate(str(source), settings.hook)
    if isinstance(found, tuple):
        return _imported(
            str(source), found, lambda loading: loading.from_registry(*found), settings
        )
    return _from_folder(found.name if Path(source).exists() else str(source), found, settings)


def own_dictionary(source: Any, settings: Settings) -> Dictionary:
    """A user's SAE, which brings its own layer."""
    dictionary = load_dictionary(source, settings)
    if settings.layer not in (None, dictionary.site.layer):
        raise HipaceError(
            f"This SAE reads layer {dictionary.site.layer}, not {settings.layer}. Unset layer."
        )
    return dictionary


def chosen_sites(settings: Settings, layers: Sequence[int], kind: str = RESIDUAL) -> list[Site]:
    """Where `local` or `eleuther` would read. A model of another depth gets matching layers."""
    model = model_info(settings.model)
    if settings.hook:
        return [Site(model, settings.hook)]
    if settings.layer is not None:
        layers = [settings.layer]
    else:
        last = model.n_layers - 1
        layers = sorted(
            {last if n == PAPER_LAYERS[-1] else n * model.n_layers // 12 for n in layers}
        )
    return [Site(model, model.hook(layer, kind)) for layer in layers]


def named_dictionaries(sites: Sequence[Site], settings: Settings) -> list[Dictionary]:
    """The `local` or `eleuther` dictionaries for some sites. They are not yet checked."""
    if settings.dictionary == "local":
        return trained_dictionaries([(site, local_recipe(settings)) for site in sites], settings)
    folders = [eleuther_folder(site) for site in sites]
    own = settings.model_copy(update={"model": sites[0].model.name, "hook": None})
    return [_from_folder("eleuther", folder, own) for folder in folders]


def checked_dictionaries(
    settings: Settings, layers: Sequence[int] = PAPER_LAYERS, kind: str = RESIDUAL
) -> dict[int, Dictionary]:
    """The dictionaries that the settings ask for, by layer, each known to fit its hook.

    `layers` is the chapter's own choice, which `settings.layer` replaces. Any other SAE than
    `local` or `eleuther` brings its own hook, and so gives one entry.
    """
    if settings.dictionary in NAMED:
        found = named_dictionaries(chosen_sites(settings, layers, kind), settings)
    else:
        found = [own_dictionary(settings.dictionary, settings)]
    samples([dictionary.site for dictionary in found], settings)
    return {dictionary.site.layer: checked(dictionary, settings) for dictionary in found}
