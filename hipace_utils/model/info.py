"""What must be known about a model, and about a place in it, without loading it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hipace_utils import lock
from hipace_utils.cache import cached
from hipace_utils.errors import HipaceError
from hipace_utils.keys import digest
from hipace_utils.progress import Bar


@contextmanager
def downloading(name: str, size: str | None = None) -> Iterator[None]:
    """Turn a failed download of `name` into one message. `size` is what a reader should expect."""
    from huggingface_hub import errors

    try:
        yield
    except (OSError, errors.HfHubHTTPError, errors.HFValidationError) as error:
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__) is not None:
            causes.append(cause)
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            raise HipaceError(
                f"{name} is gated. Accept its licence on its Hugging Face page, log in with "
                "`hf auth login`, and run again."
            ) from None
        missing = errors.RepositoryNotFoundError | errors.HFValidationError
        if any(isinstance(cause, missing) for cause in causes):
            raise HipaceError(
                f"Unknown name {name!r}: it is neither a folder nor on the Hugging Face Hub. Check "
                "the spelling, or log in with `hf auth login` if it is private."
            ) from None
        reason = str(causes[-1]).strip().partition("\n")[0]
        raise HipaceError(
            f"{name}{f' ({size})' if size else ''} must be downloaded from the Hugging Face Hub, "
            f"and the download failed: {reason.rstrip('.')}. Check the name and the connection, "
            "then run again."
        ) from None


def snapshot(
    repository: str, files: Sequence[str], revision: str | None = None, size: str | None = None
) -> Path:
    """The local folder that holds a repository's files that match the patterns in `files`."""
    from huggingface_hub import snapshot_download

    with downloading(repository, size):
        return Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=list(files), tqdm_class=Bar
            )
        )


RESIDUAL, MLP = "hook_resid_post", "hook_mlp_out"
HOOK_KINDS = (RESIDUAL, "hook_resid_pre", "hook_resid_mid", MLP, "hook_attn_out")


@dataclass(frozen=True)
class ModelInfo:
    name: str
    revision: str
    n_layers: int
    d_model: int

    @property
    def label(self) -> str:
        """The name for a page: a model in a local folder goes by the folder's own name."""
        return Path(self.name).name if Path(self.name).is_absolute() else self.name

    def hook(self, layer: int, kind: str = RESIDUAL) -> str:
        if not 0 <= layer < self.n_layers:
            raise HipaceError(
                f"{self.label} has no layer {layer}. Choose a layer from 0 to {self.n_layers - 1}."
            )
        return f"blocks.{layer}.{kind}"


def parse_hook(hook: str) -> tuple[int, str]:
    """The layer and kind of a TransformerLens hook name."""
    found = re.fullmatch(r"blocks\.(\d+)\.(\w+)", hook)
    if not found or found[2] not in HOOK_KINDS:
        raise HipaceError(
            f"Unsupported hook {hook!r}. Use blocks.N.KIND, where KIND is one of: "
            f"{', '.join(HOOK_KINDS)}."
        )
    return int(found[1]), found[2]


@dataclass(frozen=True)
class Site:
    """Where a dictionary reads, and how its input is prepared.

    `bos` starts every text with the BOS token. `centred` removes each activation's mean over its
    coordinates, as TransformerLens's `center_writing_weights` does.
    """

    model: ModelInfo
    hook: str
    bos: bool = False
    centred: bool = False

    def __post_init__(self) -> None:
        self.model.hook(self.layer)

    @property
    def layer(self) -> int:
        return parse_hook(self.hook)[0]


def paper_model() -> ModelInfo:
    return ModelInfo(**lock.section("model"))


def model_info(name: str | None) -> ModelInfo:
    """A model on the Hub or in a folder. A Hub model stays at the revision that was first seen."""
    if name is None or name.lower() == paper_model().name.lower():
        return paper_model()
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file():
        files = sorted(file for file in folder.iterdir() if file.is_file())
        revision = digest([(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files])
        name = str(folder.resolve())
        return ModelInfo(name, revision, *_folder_shape(name, revision))
    if "/" not in name and (full := _full(name)) != name:
        return model_info(full)
    return ModelInfo(name, *_hub_model(name))


@cached(version=1)
def _folder_shape(folder: str, revision: str) -> tuple[int, int]:
    return _shape(Path(folder))


@cached(version=1)
def _hub_model(name: str) -> list[object]:
    folder = snapshot(name, ["config.json"])
    return [folder.name, *_shape(folder)]


@cached(version=1)
def _full(alias: str) -> str:
    """The Hub name behind a TransformerLens alias such as `gpt2-small`, as SAEs often record."""
    from transformer_lens.model_bridge.sources.transformers.source import resolve_model_alias

    name = resolve_model_alias(alias) or alias
    return f"openai-community/{name}" if re.fullmatch(r"gpt2(-\w+)?", name) else name


def _shape(folder: Path) -> tuple[int, int]:
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
        return config.num_hidden_layers, config.hidden_size
    except (OSError, ValueError, AttributeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise HipaceError(
            f"Unknown model: its config.json is not that of a language model which Transformers "
            f"runs without remote code ({reason})."
        ) from None
