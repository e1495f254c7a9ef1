"""The command line. Each command imports its work only when it runs, so `--help` is instant."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from hipace_utils.errors import HipaceError
from hipace_utils.saes.recipe import Recipe
from hipace_utils.settings import Options, Settings
from hipace_utils.sources import CHAPTERS

_RUNNING = ("device", "dtype", "batch_size")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise HipaceError(f"{message}. See `{self.prog} --help`.")


def _options(command: argparse.ArgumentParser, schema: type[Options], *names: str) -> None:
    """One option for each named field. The schema holds its help, default and checks."""
    for name in names:
        field = schema.model_fields[name]
        default = "" if field.default is None else f" (default: {field.default})"
        command.add_argument(
            f"--{name.replace('_', '-')}",
            default=argparse.SUPPRESS,
            help=f"{field.description}{default}",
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

    run = command("run", "execute one chapter and print its results")
    run.add_argument("notebook", help=", ".join(CHAPTERS))
    run.add_argument("--out", type=Path, default=Path("_build/runs"), help="default: _build/runs")
    _parameters(run)

    build = command("build", "execute every chapter and build the site")
    build.add_argument("--out", type=Path, default=Path("_build"), help="default: _build")
    build.add_argument(
        "--no-execute", action="store_true", help="use the published results; needs no model"
    )
    _parameters(build)

    verify = command("verify", "compare a build's results with the published ones")
    verify.add_argument("folder", type=Path, metavar="DIR")

    audit = command("audit", "test any SAE for family structure and absorption")
    audit.add_argument("sae", metavar="SAE", help="a folder, RELEASE:ID or OWNER/REPO:FOLDER")
    audit.add_argument("--out", type=Path, required=True, help="the folder for the report")
    _options(audit, Settings, "model", "hook", "estimator", "families", "templates", "corpus")
    _options(audit, Settings, "draws", "seed", "preset", *_RUNNING)

    train = command("train", "train dictionaries and save them in SAELens format")
    train.add_argument("--out", type=Path, required=True, help="gets one folder for each hook")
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
    _options(train, Settings, "model", "corpus", *_RUNNING)

    sweep = command("sweep", "train or load a grid of dictionaries, and audit each")
    sweep.add_argument("grid", type=Path, metavar="FILE", help="the grid, in YAML")
    sweep.add_argument("--out", type=Path, required=True, help="the folder for the comparison")
    sweep.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask scheduler")
    _options(sweep, Settings, *_RUNNING)

    cache = command("cache", "show what the cache holds, or clear it")
    cache.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    cache.add_argument("steps", nargs="*", metavar="STEP", help="clear only these steps")
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        options = vars(parser().parse_args(arguments))
        import_module(f"hipace_utils.cli.{options.pop('command')}").main(**options)
    except HipaceError as error:
        print(f"hipace: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        print(f"hipace: {error.strerror or error}{where}.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("hipace: interrupted. Finished steps are kept.", file=sys.stderr)
        return 130
    return 0
