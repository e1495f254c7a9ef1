"""Other people's SAEs, read as weights only and brought to one SAELens form in float32."""

import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from hipace_utils.errors import HipaceError, unknown
from hipace_utils.model.info import MLP, RESIDUAL, Site, downloading, model_info
from hipace_utils.progress import announce
from hipace_utils.saes.dictionary import WEIGHTS, topk_sae
from hipace_utils.saes.locating import SPARSIFY_WEIGHTS

_ENCODERS = ("standard", "gated", "topk", "jumprelu")
_TRAINING_ONLY = ("batchtopk", "matryoshka_batchtopk")
_SUBMODULES = {None: RESIDUAL, "mlp": MLP} | dict.fromkeys(
    ["attention", "attn", "self_attn"], "hook_attn_out"
)


def _check_architecture(architecture: str) -> None:
    if "transcoder" in architecture:
        raise HipaceError(
            "This is a transcoder: it predicts another hook's activations from its input. "
            "Give an autoencoder, which reconstructs the hook that it reads."
        )
    if architecture not in _ENCODERS + _TRAINING_ONLY:
        raise unknown("SAE architecture", architecture, _ENCODERS + _TRAINING_ONLY)


def _lens_hook(name: str | None) -> str | None:
    """A Hugging Face module name such as `layers.6.mlp` as a TransformerLens hook name."""
    found = re.fullmatch(r"(?:\w+\.)*(?:layers|h)\.(\d+)(?:\.(\w+))?", name or "")
    if found and found[2] in _SUBMODULES:
        return f"blocks.{found[1]}.{_SUBMODULES[found[2]]}"
    return name if name and name.startswith(("blocks.", "hook_")) else None


@contextmanager
def _reading(source: object) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except HipaceError:
        raise
    except SafetensorError as error:
        raise HipaceError(
            f"The weights in {source} are truncated or damaged ({error}). Fetch them again."
        ) from None
    except (KeyError, ValueError, RuntimeError, TypeError, AttributeError) as error:
        reason = " ".join(str(error).split())[:300]
        raise HipaceError(
            f"The cfg.json in {source} is damaged or does not describe its weights "
            f"({type(error).__name__}: {reason})."
        ) from None


def _from_sparsify(folder: Path, config: dict[str, Any]) -> Any:
    if config.get("transcode") or config.get("skip_connection"):
        _check_architecture("transcoder")
    if config.get("activation", "topk") != "topk" or config.get("signed"):
        raise HipaceError("Of sparsify's activations, only unsigned topk is supported.")
    weights = load_file(folder / SPARSIFY_WEIGHTS)
    names = ("encoder.weight", "W_dec", "b_dec", "encoder.bias")
    encoder, decoder, centre, bias = (weights[name] for name in names)
    sae = topk_sae(encoder, decoder, centre, bias, config["k"])
    run = folder.parent / "config.json"
    sae.cfg.metadata.model_name = (
        json.loads(run.read_bytes()).get("model") if run.exists() else None
    )
    sae.cfg.metadata.hook_name = folder.name
    sae.cfg.metadata.prepend_bos = False
    return sae


def from_folder(folder: Path) -> Any:
    from sae_lens import SAE, TrainingSAE

    with _reading(folder):
        config = json.loads((folder / "cfg.json").read_bytes())
        if not (folder / WEIGHTS).exists():
            return _from_sparsify(folder, config)
        architecture = config.get("architecture", "standard")
        _check_architecture(architecture)
        kind = TrainingSAE if architecture in _TRAINING_ONLY else SAE
        return from_object(kind.load_from_disk(folder, dtype="float32"))


def from_registry(release: str, sae_id: str) -> Any:
    from sae_lens import SAE
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    registry = get_pretrained_saes_directory()
    if release not in registry:
        raise unknown("SAELens release", release, registry)
    if sae_id not in registry[release].saes_map:
        raise unknown(f"SAE in {release}", sae_id, registry[release].saes_map)
    with (
        _reading(f"{release}:{sae_id}"),
        downloading(registry[release].repo_id),
        patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"),
    ):
        sae = SAE.from_pretrained(release, sae_id, dtype="float32")
    if registry[release].conversion_func == "sparsify":
        sae.cfg.metadata.prepend_bos = False  # SAELens says True, but sparsify trains without
    return from_object(sae)


def from_object(sae: Any) -> Any:
    """A float32 copy on the CPU. A training object becomes its inference form."""
    from sae_lens import SAE, TrainingSAE

    if not isinstance(sae, SAE):
        raise HipaceError(
            f"Expected a folder, a name or an SAELens SAE object, not a {type(sae).__name__}."
        )
    architecture = sae.cfg.architecture()
    _check_architecture(architecture)
    with warnings.catch_warnings(action="ignore"):
        if isinstance(sae, TrainingSAE):
            with TemporaryDirectory() as folder:
                sae.save_inference_model(folder)
                sae = SAE.load_from_disk(folder)
            sae.cfg.metadata.trained_as = architecture
        copy = SAE.from_dict({**sae.cfg.to_dict(), "device": "meta"})
    weights = {name: value.to("cpu", torch.float32) for name, value in sae.state_dict().items()}
    copy.load_state_dict(weights, assign=True)
    return copy.to("cpu")


def site_of(sae: Any, model: str | None, hook: str | None) -> Site:
    """Where the SAE reads, by its own metadata unless `model` or `hook` says otherwise."""
    for name, weight in sae.state_dict().items():
        # An infinite threshold is how a JumpReLU switches a latent off.
        if weight.isnan().any() or (name != "threshold" and weight.isinf().any()):
            raise HipaceError(f"The SAE's {name} holds NaN or infinite values: it is unusable.")
    metadata = sae.cfg.metadata
    hook = hook or _lens_hook(metadata.hook_name)
    if hook is None:
        raise HipaceError(
            "The SAE does not say which hook it reads, and its folder's name does not either. "
            "Give one, as in --hook blocks.6.hook_resid_post."
        )
    info = model_info(model or metadata.model_name)
    if not (model or metadata.model_name):
        announce(f"The SAE does not name its model; taking {info.label}. Use --model for another.")
    options = metadata.model_from_pretrained_kwargs or {}
    centred = bool(options.get("center_writing_weights"))
    site = Site(info, _lens_hook(hook) or hook, bool(metadata.prepend_bos), centred)
    if sae.cfg.d_in != info.d_model:
        raise HipaceError(
            f"Wrong width: the SAE reads {sae.cfg.d_in} dimensions, but {info.label} has "
            f"{info.d_model}. Use --model to name the model that it was trained on."
        )
    return site
