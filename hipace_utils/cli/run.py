"""`hipace run`: execute one chapter and print its results."""

from collections.abc import Sequence
from pathlib import Path

from hipace_utils.cli.execution import checked_parameters, execute


def main(notebook: str, out: Path, parameters: Sequence[Sequence[str]], **options: str) -> None:
    chapter = Path(notebook).name.removesuffix(".ipynb")
    values = checked_parameters(parameters, options, [chapter])
    results = Path(values.get("results_dir") or out)
    target = out / f"{chapter}.ipynb"
    execute(chapter, target, {**values, "results_dir": str(results)})

    from hipace_utils.report.results import read_results
    from hipace_utils.report.tables import plain_line

    for result in read_results(results / f"{chapter}.json").claims:
        print(plain_line(result))
    print(f"Executed notebook: {target}\nResults: {results / f'{chapter}.json'}")
