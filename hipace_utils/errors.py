"""The one exception that stands for a user's mistake."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class HipaceError(ValueError):
    """Bad input or a missing resource. The message names the cause and the cure."""

    def _render_traceback_(self) -> list[str]:
        """Have IPython show the message alone: the call stack would not help the reader."""
        return [f"HipaceError: {self}"]


def reason(error: BaseException) -> str:
    """The first line of a library's message."""
    return str(error).strip().partition("\n")[0].rstrip(".")[:300] or type(error).__name__


@contextmanager
def failing_as(fault: str, cure: str = "") -> Iterator[None]:
    """Turn a failure in someone else's code into one message, with its reason after `fault`."""
    try:
        yield
    except HipaceError:
        raise
    except Exception as error:
        raise HipaceError(f"{fault}: {reason(error)}. {cure}".strip()) from error


def unknown(kind: str, name: str, choices: Iterable[str]) -> HipaceError:
    """The error for a name that is not among the valid choices."""
    valid = list(choices)
    close = get_close_matches(name, valid, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    listed = ", ".join(valid[:20]) + (f" and {len(valid) - 20} more" if len(valid) > 20 else "")
    return HipaceError(f"Unknown {kind} {name!r}.{hint} Choose from: {listed}.")
