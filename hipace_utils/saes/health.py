"""How well a dictionary fits activations that it was not trained on."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from hipace_utils.cache import cached
from hipace_utils.errors import HipaceError
from hipace_utils.model.corpus import Corpus, Sample, _samples, samples
from hipace_utils.model.info import MLP, RESIDUAL
from hipace_utils.saes.dictionary import Dictionary
from hipace_utils.settings import Runtime, Settings

UNFIT = 0.8


@dataclass(frozen=True)
class Health:
    """`fvu`: variance about the mean left unexplained. `l0`: mean active latents a token.

    `dead`: the share of latents that were never active on the `tokens` measured.
    """

    fvu: float
    l0: float
    dead: float
    tokens: int


def measure_health(dictionary: Dictionary, sample: np.ndarray, device: str | None = None) -> Health:
    error = 0.0
    firings = np.zeros(dictionary.width, dtype=np.int64)
    for sae, batch, activations in dictionary.passes(sample, device):
        error += float((sae.decode(activations) - batch).square().sum())
        active = activations.nonzero()[:, 1]
        firings += active.bincount(minlength=dictionary.width).cpu().numpy()
    variance = float(np.square(sample - sample.mean(0)).sum(dtype=float))
    return Health(
        fvu=error / variance if variance and np.isfinite(error) else float("inf"),
        l0=float(firings.sum() / len(sample)),
        dead=float(np.mean(firings == 0)),
        tokens=len(sample),
    )


@cached
def _health(dictionary: Dictionary, sample: Sample, runtime: Runtime) -> dict[str, Any]:
    return asdict(measure_health(dictionary, sample.activations, runtime.device))


def health(dictionary: Dictionary, settings: Settings) -> Health:
    (sample,) = samples([dictionary.site], settings)
    return Health(**_health(dictionary, sample, settings.runtime))


def checked(dictionary: Dictionary, settings: Settings) -> Dictionary:
    """The dictionary, or an error that names the hook where it fits best."""
    fvu = health(dictionary, settings).fvu
    if fvu < UNFIT:
        return dictionary
    site = dictionary.site
    sites = [replace(site, hook=site.model.hook(0, "hook_resid_pre"))] + [
        replace(site, hook=site.model.hook(layer, kind))
        for layer in range(site.model.n_layers)
        for kind in (RESIDUAL, MLP, "hook_attn_out")
    ]
    fits = {
        other.hook: measure_health(dictionary, sample, settings.device).fvu
        for other, sample in zip(
            sites,
            _samples.__wrapped__(sites, Corpus(settings.corpus), 500, True, settings.runtime),
            strict=True,
        )
    }
    best = min(fits, key=fits.__getitem__)
    cure = (
        f"Try --hook {best}."
        if fits[best] < UNFIT and best != site.hook
        else "So no hook fits: check the model (--model) and the SAE's training."
    )
    raise HipaceError(
        f"The dictionary does not fit {site.hook} of {site.model.label}: its FVU is {fvu:.2f}, and "
        f"{UNFIT} or more is refused. It fits best at {best}, with FVU {fits[best]:.2f}. {cure}"
    )
