"""Executing a chapter with papermill."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from hipace_utils import sources
from hipace_utils.errors import HipaceError
from hipace_utils.model.info import model_info
from hipace_utils.settings import Settings, refuse_unknown, validated


def checked_parameters(
    pairs: Sequence[Sequence[str]], options: Mapping[str, str], chapters: Sequence[str]
) -> dict[str, Any]:
    """Typed values of `-p NAME VALUE` pairs and options, each declared by one of the chapters."""
    given: dict[str, Any] = {name: None if value == "None" else value for name, value in pairs}
    declared = [sources.declared_parameters(sources.notebook_path(name)) for name in chapters]
    refuse_unknown(given, dict.fromkeys(name for names in declared for name in names))
    given.update(options)
    settings = validated(Settings, given)
    if settings.layer is not None and (settings.model or settings.dictionary == "local"):
        model_info(settings.model).hook(settings.layer)
    return settings.model_dump(mode="json", include=set(given))


def execute(chapter: str, target: Path, parameters: Mapping[str, Any]) -> None:
    """Run a chapter into the notebook `target`, with those parameters that it declares."""
    import papermill

    source = sources.notebook_path(chapter)
    declared = sources.declared_parameters(source)
    target.parent.mkdir(parents=True, exist_ok=True)
    logging.getLogger("papermill").setLevel(logging.ERROR)
    # The `python3` kernel is whichever Python comes first on the path; make that this one.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    try:
        with patch.dict(os.environ, PATH=path):
            papermill.execute_notebook(
                source,
                target,
                {name: value for name, value in parameters.items() if name in declared},
                progress_bar={"desc": chapter, "mininterval": 0.5 if sys.stderr.isatty() else 30},
                log_output=True,
                stderr_file=sys.stderr,
                request_save_on_cell_execute=False,
                extra_arguments=["--IPKernelApp.log_level=ERROR"],
            )
    except papermill.PapermillExecutionError as error:
        first_line = error.source.strip().partition("\n")[0]
        cause = error.evalue if error.ename == "HipaceError" else f"{error.ename}: {error.evalue}"
        raise HipaceError(
            f"{cause}\n{chapter} failed in cell {error.exec_count} (`{first_line}`). "
            f"The notebook so far is {target}."
        ) from None
