"""The one type behind which every dictionary stands: trained, loaded or a control."""

import json
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import safe_open
from scipy import sparse

from hipace_utils.keys import digest, file_digest
from hipace_utils.model.info import ModelInfo, Site
from hipace_utils.stats import unit

if TYPE_CHECKING:
    from torch import Tensor

WEIGHTS = "sae_weights.safetensors"
_ACTIVATIONS_AT_ONCE = 2**23


@dataclass(frozen=True, eq=False)
class Dictionary:
    """A sparse dictionary, with the model, hook and preprocessing that it reads.

    `id` hashes its content, and `budget` is None unless it is a TopK. `weight` gives a matrix by
    its SAELens name, and `module` the SAELens object, which does all the encoding. `recipe` says
    how we trained it, if we did.
    """

    name: str
    id: str
    site: Site
    architecture: str
    width: int
    budget: int | None
    weight: Callable[[str], np.ndarray] = field(repr=False)
    module: Callable[[], Any] = field(repr=False)
    recipe: dict[str, Any] | None = None

    @property
    def key(self) -> str:
        return self.id

    @cached_property
    def atoms(self) -> np.ndarray:
        """The decoder's rows at unit length, [latent, d_model]."""
        return unit(self.weight("W_dec"))

    def save(self, folder: Path) -> None:
        """Write the dictionary in SAELens format. Each file appears whole or not at all."""
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder, prefix=".partial") as draft:
            write_sae(self.module(), Path(draft))
            for name in (WEIGHTS, "cfg.json"):
                (Path(draft) / name).replace(folder / name)

    def passes(self, x: np.ndarray, device: str | None) -> "Iterator[tuple[Any, Tensor, Tensor]]":
        """For each batch of `x`: the SAELens object, the batch, and its raw activations."""
        import torch

        from hipace_utils.hardware import FastProducts, pick_device

        sae = self.module().to(pick_device(device))
        rows = max(64, _ACTIVATIONS_AT_ONCE // self.width)
        with torch.no_grad(), FastProducts():
            for start in range(0, len(x), rows):
                batch = torch.tensor(x[start : start + rows], device=sae.device)
                yield sae, batch, sae.encode(batch)

    def encode(self, x: np.ndarray, device: str | None = None) -> sparse.csr_array:
        """Activations [row, latent], each times its atom's norm after the SAE's own selection."""
        parts, norms = [], None
        for sae, _, activations in self.passes(x, device):
            if norms is None:
                norms = sae.W_dec.norm(dim=-1).cpu().numpy()
                if getattr(sae.cfg, "rescale_acts_by_decoder_norm", False):
                    norms[:] = 1  # such an SAE decodes with unit atoms
            where = activations.nonzero(as_tuple=True)
            rows, latents, values = (part.cpu().numpy() for part in (*where, activations[where]))
            shape = tuple(activations.shape)
            parts.append(sparse.csr_array((values * norms[latents], (rows, latents)), shape=shape))
        return sparse.vstack(parts, format="csr")


def topk_sae(
    encoder: "Tensor", decoder: "Tensor", centre: "Tensor", bias: "Tensor", budget: int
) -> Any:
    """The SAELens object for `TopK((x - centre) encoder^T + bias) decoder + centre`."""
    from sae_lens import TopKSAE, TopKSAEConfig

    width, d_in = decoder.shape
    sae = TopKSAE(TopKSAEConfig(d_in=d_in, d_sae=width, k=budget, device="meta"))
    weights = {"W_enc": encoder.T, "W_dec": decoder, "b_dec": centre, "b_enc": bias}
    weights = {name: value.detach().float().contiguous() for name, value in weights.items()}
    sae.load_state_dict(weights, assign=True)
    return sae.to("cpu")


def write_sae(sae: Any, folder: Path) -> None:
    """Save in SAELens format. The bytes go through Python, so a full disk is an `OSError`."""
    from safetensors.torch import save

    weights = {name: value.contiguous() for name, value in sae.state_dict().items()}
    (folder / WEIGHTS).write_bytes(save(weights))
    (folder / "cfg.json").write_text(json.dumps(sae.cfg.to_dict(), indent=1, default=str))


def store(sae: Any, site: Site, folder: Path) -> None:
    """Save an SAE in the cache, with what `open_stored` needs to know without SAELens."""
    write_sae(sae, folder)
    config = {k: v for k, v in sae.cfg.to_dict().items() if k not in ("metadata", "device")}
    card = {
        "id": digest([file_digest(folder / WEIGHTS), config, site]),
        "site": asdict(site),
        "architecture": sae.cfg.metadata.trained_as or sae.cfg.architecture(),
        "width": sae.cfg.d_sae,
        "budget": getattr(sae.cfg, "k", None),
    }
    (folder / "card.json").write_text(json.dumps(card))


def open_stored(folder: Path, name: str) -> Dictionary:
    def weight(key: str) -> np.ndarray:
        with safe_open(folder / WEIGHTS, "np") as weights:
            return np.asarray(weights.get_tensor(key))

    def module() -> Any:
        from sae_lens import SAE

        with warnings.catch_warnings(action="ignore"):  # `Site` honours what it warns of
            return SAE.load_from_disk(folder)

    card = json.loads((folder / "card.json").read_bytes())
    site = card.pop("site")
    site = Site(ModelInfo(**site.pop("model")), **site)
    recipe = json.loads((folder / "cfg.json").read_bytes())["metadata"].get("recipe")
    return Dictionary(name=name, site=site, weight=weight, module=module, recipe=recipe, **card)
