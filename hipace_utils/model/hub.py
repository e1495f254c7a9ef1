"""Downloads from the Hugging Face Hub, with errors that say what to do."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hipace_utils.errors import HipaceError
from hipace_utils.progress import Bar


def reason(error: BaseException) -> str:
    """The first line of a library's message."""
    return str(error).strip().partition("\n")[0].rstrip(".")[:300] or type(error).__name__


@contextmanager
def downloading(name: str, size: str | None = None, *also: type[Exception]) -> Iterator[None]:
    """Turn a failed download of `name` into one message. `size` is what a reader should expect."""
    from huggingface_hub import errors

    failures: tuple[type[Exception], ...] = OSError, errors.HTTPError, errors.HFValidationError
    try:
        yield
    except failures + also as error:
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
        raise HipaceError(
            f"{name}{f' ({size})' if size else ''} must be downloaded from the Hugging Face Hub, "
            f"and the download failed: {reason(causes[-1])}. Check the name and the connection, "
            "then run again."
        ) from None


def snapshot(
    repository: str, files: Sequence[str], revision: str | None = None, size: str | None = None
) -> Path:
    """The local folder that holds a repository's files that match the patterns in `files`."""
    from huggingface_hub import snapshot_download

    with downloading(repository, size, Exception):
        return Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=list(files), tqdm_class=Bar
            )
        )
