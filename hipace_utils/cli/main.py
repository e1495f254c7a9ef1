"""The command line. Each command imports its work only when it runs, so `--help` is instant."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version
from typing import Any, NoReturn

from hipace_utils.errors import HipaceError
from hipace_utils.memory import reuse_freed_memory
from hipace_utils.outputs import expanded
from hipace_utils.saes.recipe import Recipe
from hipace_utils.settings import Options, Settings
from hipace_utils.sources import CHAPTERS

_RUNNING = ("device", "dtype", "batch_size")
_MODULES = {"run": "run", "build": "build", "verify": "build"}
_SWITCHES: dict[str, dict[str, Any]] = {
    "allow_unfit": {"action": "store_true"},
    "prepend_bos": {"nargs": "?", "const": True, "metavar": "true|false"},
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise HipaceError(f"{message}. See `{self.prog} --help`.")


def _options(command: argparse.ArgumentParser, schema: type[Options], *names: str) -> None:
    """One option for each named field. The schema holds its help, default and checks."""
    for name in names:
        field = schema.model_fields[name]
        default = (
            "" if field.default is None or name in _SWITCHES else f" (default: {field.default})"
        )
        command.add_argument(
            f"--{name.replace('_', '-')}",
            default=argparse.SUPPRESS,
            help=f"{field.description}{default}",
            **_SWITCHES.get(name, {}),
        )


def _parameters(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "-p",
        "--p",
        dest="parameters",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a notebook parameter; may be repeated",
    )
    _options(command, Settings, *_RUNNING)


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="hipace", description="Feature absorption in sparse autoencoders.")
    top.add_argument("--version", action="version", version=f"hipace {version('hipace')}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    run = command("run", "execute a chapter or notebook and print its results")
    run.add_argument("notebook", help=f"a notebook's path, or one of: {', '.join(CHAPTERS)}")
    run.add_argument("--out", type=expanded, default="_build/runs", help="default: _build/runs")
    _parameters(run)

    build = command("build", "execute every chapter and build the site")
    build.add_argument("--out", type=expanded, default="_build", help="default: _build")
    build.add_argument(
        "--no-execute", action="store_true", help="use the published results; needs no model"
    )
    _parameters(build)

    verify = command("verify", "compare a build's results with the published ones")
    verify.add_argument("folder", type=expanded, metavar="DIR")

    audit = command("audit", "measure whether and where an SAE absorbs")
    audit.add_argument("sae", metavar="SAE", help="a folder, RELEASE:ID or OWNER/REPO:FOLDER")
    audit.add_argument("--out", type=expanded, required=True, help="the folder for the report")
    _options(
        audit, Settings, "model", "hook", "prepend_bos", "allow_unfit", "families", "templates"
    )
    _options(audit, Settings, "corpus", "train_corpus", "estimator", "draws", "seed", "preset")
    _options(audit, Settings, "max_words", *_RUNNING)

    compare = command("compare", "say which of several audited SAEs absorbs less")
    compare.add_argument("folders", nargs="+", type=expanded, metavar="DIR", help="finished audits")
    compare.add_argument("--out", type=expanded, required=True, help="the folder for the result")

    train = command("train", "train dictionaries and save them in SAELens format")
    train.add_argument("--out", type=expanded, required=True, help="gets one folder for each hook")
    train.add_argument(
        "--hook",
        dest="hooks",
        action="append",
        default=[],
        metavar="HOOK",
        help="may be repeated (default: the residual stream after the middle layer)",
    )
    train.add_argument("--overwrite", action="store_true", help="replace existing dictionaries")
    _options(train, Recipe, "architecture", "width", "budget", "tokens", "passes", "seed")
    train.add_argument(
        "--corpus",
        dest="train_corpus",
        metavar="CORPUS",
        help="text to train on: a file or a data set; unset: WordNet's glosses",
    )
    _options(train, Settings, "model", *_RUNNING)

    sweep = command("sweep", "train or load a grid of dictionaries, and audit each")
    sweep.add_argument("grid", type=expanded, metavar="FILE", help="the grid, in YAML")
    sweep.add_argument("--out", type=expanded, required=True, help="the folder for the comparison")
    sweep.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask scheduler")
    _options(sweep, Settings, *_RUNNING)

    cache = command("cache", "show what the cache holds, or clear it")
    cache.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    cache.add_argument("steps", nargs="*", metavar="STEP", help="clear only these steps")
    return top


def reported(work: Callable[[], object]) -> int:
    """Do `work`, and turn what a user can cause into one message and an exit status."""
    try:
        work()
    except HipaceError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}."
    except MemoryError:
        message = "out of memory. Use a smaller model, dictionary or --batch-size."
    except KeyboardInterrupt:
        print("hipace: interrupted. Finished steps are kept.", file=sys.stderr)
        return 130
    else:
        return 0
    print(f"hipace: {message}", file=sys.stderr)
    return 1


def main(arguments: Sequence[str] | None = None) -> int:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")

    def work() -> None:
        options = vars(parser().parse_args(arguments))
        name = options.pop("command")
        reuse_freed_memory()
        getattr(import_module(f"hipace_utils.cli.{_MODULES.get(name, 'commands')}"), name)(
            **options
        )

    return reported(work)
