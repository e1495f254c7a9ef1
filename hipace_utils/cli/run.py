"""`hipace run` and `hipace build`: notebooks executed with papermill, one or the whole book."""

import glob
import json
import logging
import re
import shutil
import sys
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nbformat
import papermill
from filelock import FileLock, Timeout
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from hipace_utils import builtin, sources
from hipace_utils.errors import HipaceError, failing_as
from hipace_utils.model.info import MLP, model_info
from hipace_utils.outputs import BUILD_MARK, BUILD_PARTS, Outputs, expanded, files_in
from hipace_utils.progress import announce
from hipace_utils.report.results import plain_line, read_results
from hipace_utils.saes.loading import chosen_sites, named_dictionaries
from hipace_utils.settings import PAPER_LAYERS, Settings, refuse_unknown, validated


class _OwnKernel(AsyncKernelManager):
    """With no folder of installed kernels to search, `python3` is this very Python."""

    def __init__(self, **options: Any) -> None:
        super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)


def _declared(notebook: Path) -> dict[str, Any]:
    with failing_as(f"{notebook} is not a notebook whose parameters are plain values"):
        nbformat.validate(nbformat.read(notebook, as_version=4))
        return sources.declared_parameters(notebook)


def _typed(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    except ValueError:
        return text


def checked_parameters(
    pairs: Sequence[Sequence[str]], options: Mapping[str, str], notebooks: Iterable[Path]
) -> dict[str, Any]:
    """Typed values of `-p NAME VALUE` pairs and options, each declared by one of the notebooks."""
    for name, times in Counter([*(name for name, _ in pairs), *options]).items():
        if times > 1:
            raise HipaceError(f"{name} is given twice. A run takes one value of it.")
    given: dict[str, Any] = {name: None if value == "None" else value for name, value in pairs}
    refuse_unknown(given, dict.fromkeys(name for path in notebooks for name in _declared(path)))
    own = {name: given.pop(name) for name in list(given) if name not in Settings.model_fields}
    settings = validated(Settings, {**given, **options})
    if settings.layer is not None and (settings.model or settings.dictionary == "local"):
        model_info(settings.model).hook(settings.layer)
    builtin.inputs(settings)
    values = settings.model_dump(mode="json", exclude_unset=True)
    return values | {name: text and _typed(text) for name, text in own.items()}


def execute(source: Path, out: Outputs, parameters: Mapping[str, Any]) -> Path:
    """Run a notebook with those parameters that it declares, and write it to `out` by its name."""
    declared, failure = _declared(source), None
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    with TemporaryDirectory() as scratch:
        draft = Path(scratch, "draft.ipynb")
        try:
            papermill.execute_notebook(
                nbformat.read(source, as_version=4),  # papermill would fill in a path's braces
                str(draft).replace("{", "{{").replace("}", "}}"),
                {name: value for name, value in parameters.items() if name in declared},
                kernel_name="python3",
                language="python",
                kernel_manager_class=_OwnKernel,
                progress_bar={"desc": source.stem, "mininterval": 1 if sys.stderr.isatty() else 30},
                log_output=True,
                stderr_file=sys.stderr,
                request_save_on_cell_execute=False,
                extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
            )
        except DeadKernelError:
            raise HipaceError(
                f"Python died in {source.stem}, perhaps for lack of memory."
            ) from None
        except papermill.PapermillExecutionError as error:
            failure = error
        target = out.write(source.name, draft)
    if failure is None:
        return target
    first_line = failure.source.strip().partition("\n")[0]
    cause = f"{failure.ename}: {failure.evalue}".removeprefix("HipaceError: ")
    raise HipaceError(
        f"{cause}\n{source.stem} failed in cell {failure.exec_count} (`{first_line}`). "
        f"The notebook so far is {target}."
    )


def _source(notebook: str) -> Path:
    """A bare name is a chapter, unless it is that of a notebook in the working folder."""
    path = expanded(notebook)
    if path.is_file() and notebook not in sources.CHAPTERS:
        return path
    if path.name != notebook:
        raise HipaceError(f"The notebook {notebook} does not exist.")
    return sources.notebook_path(notebook.removesuffix(".ipynb"))


def run(notebook: str, out: Path, parameters: Sequence[Sequence[str]], **options: str) -> None:
    source = _source(notebook)
    declared = _declared(source)
    values = checked_parameters(parameters, options, [source])
    used = [source, *(declared | values).values()]
    executed = Outputs(out, [glob.escape(source.name)], used)
    results = expanded(values.get("results_dir") or declared.get("results_dir") or out)
    code = "\n".join(cell.source for cell in nbformat.read(source, as_version=4).cells)
    chapters = re.findall(r"""= Chapter\(["'](\w+)""", code) if "results_dir" in declared else []
    for chapter in chapters:
        Outputs(results, [f"{chapter}.json", f"{chapter}-*.csv"], used)
    target = execute(source, executed, {**values, "results_dir": str(results)})
    for file in filter(Path.exists, (results / f"{chapter}.json" for chapter in chapters)):
        print(*map(plain_line, read_results(file).claims), f"Results: {file}", sep="\n")
    print(f"Executed notebook: {target}")


def was_executed(out: Path) -> bool:
    """Whether `out` holds results of its own, and not a copy of the published ones."""
    return (out / BUILD_MARK).is_file() and (out / BUILD_MARK).read_bytes().strip() == b"executed"


def _train_together(settings: Settings) -> None:
    """The chapters' five local dictionaries, from one pass of the model in place of two."""
    if settings.dictionary == "local" and settings.layer is None and settings.hook is None:
        sites = chosen_sites(settings, PAPER_LAYERS) + chosen_sites(settings, [6], MLP)
        named_dictionaries(sites, settings)


def _execute_all(draft: Path, parameters: Mapping[str, Any]) -> None:
    executed, seconds = Outputs(draft / "executed", ["**"]), {}
    for number, chapter in enumerate(sources.CHAPTERS, 1):
        announce(f"[{number}/{len(sources.CHAPTERS)}] Executing {chapter}")
        started = time.perf_counter()
        if chapter == "rq2":
            _train_together(Settings(**parameters))
        values = {**parameters, "results_dir": str(draft / "results")}
        execute(sources.notebook_path(chapter), executed, values)
        seconds[chapter] = round(time.perf_counter() - started)
    executed.write("seconds.json", json.dumps(seconds, indent=1) + "\n")


def build(out: Path, no_execute: bool, parameters: Sequence[Sequence[str]], **options: str) -> None:
    """Made in a draft folder and moved at the end, so a failure leaves the earlier build whole."""
    from hipace_utils.report.site import build_site  # Sphinx would slow every run

    notebooks = map(sources.notebook_path, sources.CHAPTERS)
    values = checked_parameters(parameters, options, notebooks)
    if "results_dir" in values:
        raise HipaceError("A build writes its results to DIR/results. Use --out, not results_dir.")
    if no_execute and values:
        raise HipaceError("--no-execute shows the published results, so it takes no parameters.")
    site_only = no_execute and was_executed(out)
    mark = Outputs(out, [BUILD_MARK])
    parts = {
        name: Outputs(out / name, ["**"], values.values())
        for name in (["html"] if site_only else BUILD_PARTS)
    }
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".hipace-lock").acquire(timeout=0)
    except Timeout:
        raise HipaceError(f"Another build is writing to {out}. Wait, or use --out.") from None
    with lock:
        draft = out.absolute() / ".hipace-draft"
        shutil.rmtree(draft, ignore_errors=True)
        if no_execute:
            for name in ("executed", "results"):
                shutil.copytree(sources.BOOK / name, draft / name)
        else:
            _execute_all(draft, values)
        announce("Building the site")
        build_site(draft)
        for name, part in parts.items():
            part.replace({file: draft / name / file for file in files_in(draft / name)})
        if site_only:
            announce(f"The site shows the published results. Your own stay in {out / 'results'}.")
        else:
            mark.write(BUILD_MARK, "published\n" if no_execute else "executed\n")
        shutil.rmtree(draft)
    print(f"The book is at {out / 'html' / 'index.html'}")
