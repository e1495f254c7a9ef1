"""From what a trainer recorded to the site that an SAE reads: each field is honoured or refused."""

from typing import Any

from hipace_utils import lock
from hipace_utils.cache import cached
from hipace_utils.errors import HipaceError
from hipace_utils.model.info import ModelInfo, Site, model_info, parse_hook
from hipace_utils.model.tokenizer import load_tokenizer
from hipace_utils.progress import announce
from hipace_utils.settings import Settings

Record = dict[str, Any]

_MODEL_CLASSES = (None, "HookedTransformer", "TransformerBridge", "AutoModelForCausalLM")
_PROCESSING = "center_writing_weights fold_ln fold_value_biases refactor_factored_attn_matrices"
_NO_EFFECT = (
    "attn_implementation cache_dir center_unembed default_padding_side default_prepend_bos device "
    "device_map dtype force_download local_files_only low_cpu_mem_usage max_memory move_to_device "
    "n_devices token torch_dtype trust_remote_code use_safetensors"
)
_TYPES: Record = {
    "model_name": str,
    "hook_name": str,
    "neuronpedia_id": str,
    "context_size": int,
    "prepend_bos": int,
    "seqpos_slice": list | tuple,
    "model_from_pretrained_kwargs": dict,
}
_OTHER_KINDS = {
    "transcoder": "This is a transcoder: it predicts another hook's activations from its input.",
    "temporal": "This is a temporal SAE: its code for a token depends on the tokens before it.",
    "batchtopk_bsf": "This batchtopk_bsf selects over a whole batch; use its inference form.",
}


def check_kind(name: str) -> None:
    for kind, fault in _OTHER_KINDS.items():
        if kind in name:
            raise HipaceError(f"{fault} Give an autoencoder that reconstructs each token alone.")


def unsupported(field: str, value: object, cure: str = "") -> HipaceError:
    return HipaceError(
        f"The SAE records {field} = {value!r}, which changes what it reads or computes, and which "
        f"HiPACE cannot reproduce. {cure}".strip()
    )


def _model(record: Record, options: Record, given: Any) -> ModelInfo:
    """A model that the user gives stands for the recorded one, with its revision and options."""
    name = record.get("model_name")
    revision = options.get("revision") or record.get("model_revision")
    ignorable = [*_PROCESSING.split(), *_NO_EFFECT.split(), "revision"]
    for option, value in options.items():
        if option not in ignorable and value is not None and value is not False:
            if given is None:
                raise unsupported(option, value, "Give that very model with --model.")
            announce(f"The SAE's model had {option} = {value!r}; using the model given as it is.")
    if name and (given is None or (isinstance(given, str) and given == name)):
        return model_info(name, revision)
    info = model_info(given)
    if given is None:
        announce(f"The SAE does not name its model; taking {info.label}. Use --model for another.")
    return info


def _hook(record: Record, given: str | None) -> str:
    if not (hook := given or record.get("hook_name") or record.get("hf_hook_name")):
        raise HipaceError(
            "The SAE does not say which hook it reads, and its folder's name does not either. "
            "Give one, as in --hook blocks.6.hook_resid_post."
        )
    if record.get("hook_name_out"):
        check_kind("transcoder")
    if (head := record.get("hook_head_index")) is not None:
        if hook.endswith("hook_z"):
            return f"{hook}.{head}"
        if not given:
            raise unsupported("hook_head_index", head, "Only a head of hook_z can be read.")
    try:
        parse_hook(hook)
    except HipaceError as error:
        raise HipaceError(f"{error} Name the SAE's hook with --hook.") from None
    return str(hook)


@cached
def _special_tokens(info: ModelInfo) -> Record:
    tokenizer = load_tokenizer(info)
    return {"ids": list(tokenizer.markers), "has": tokenizer.has_bos, "adds": tokenizer.adds_bos}


def _check_tokens(record: Record, info: ModelInfo) -> None:
    """We read every position but the first, and no special token."""
    context = lock.section("corpus")["context"]
    trained = record.get("context_size") or context
    positions = range(trained)[slice(*record.get("seqpos_slice") or [None])]
    if 1 not in positions or positions.step != 1:
        raise unsupported("seqpos_slice", record["seqpos_slice"], "Words are read from position 1.")
    if positions.stop < context:
        announce(
            f"The SAE saw {positions.stop} positions (context_size); its FVU is taken on {context}."
        )
    for field in ("exclude_special_tokens", "exclude_tokens"):
        excluded = record.get(field)
        if isinstance(excluded, list) and set(excluded) - set(_special_tokens(info)["ids"]):
            raise unsupported(field, excluded, "Only special tokens can be left out.")


def _bos(record: Record, given: bool | None, info: ModelInfo) -> bool:
    said = record.get("prepend_bos")
    if given is not None:
        if said not in (None, given):
            announce(f"The SAE records prepend_bos = {said}; using {given}, as asked.")
        return given
    if said and record.get("model_class_name") == "AutoModelForCausalLM":
        return bool(_special_tokens(info)["has"])  # only TransformerLens takes EOS in its place
    return bool(_special_tokens(info)["adds"] if said is None else said)


def _centred(options: Record, hook: str) -> bool:
    """Of TransformerLens's processing, these steps move the activations at a hook."""
    if "hook_z" not in hook:
        return bool(options.get("center_writing_weights"))
    if options.get("refactor_factored_attn_matrices"):
        raise unsupported("refactor_factored_attn_matrices", True)
    if options.get("fold_value_biases") and not options.get("fold_ln"):
        raise unsupported("fold_value_biases", True, "It is supported together with fold_ln.")
    return bool(options.get("fold_value_biases"))


def site_of(record: Record, d_in: int, settings: Settings, model: Any = None) -> Site:
    """Where the SAE reads, by its own record unless the settings or `model` say otherwise."""
    for field, kind in _TYPES.items():
        if not isinstance(record.get(field), kind | None):
            raise HipaceError(f"The SAE's metadata is damaged: its {field} is {record[field]!r}.")
    if record.get("model_class_name") not in _MODEL_CLASSES:
        raise unsupported("model_class_name", record["model_class_name"])
    if record.get("model_kwargs"):
        raise unsupported("model_kwargs", record["model_kwargs"])
    options = record.get("model_from_pretrained_kwargs") or {}
    hook = _hook(record, settings.hook)
    info = _model(record, options, settings.model if model is None else model)
    _check_tokens(record, info)
    site = Site(info, hook, _bos(record, settings.prepend_bos, info), _centred(options, hook))
    if d_in != site.width:
        raise HipaceError(
            f"Wrong width: the SAE reads {d_in} dimensions, but {site.hook} of {info.label} has "
            f"{site.width}. Use --model and --hook to name what it was trained on."
        )
    return site
