"""Running a light notebook's cells in this process, so that tests can reach what they define."""

import json
from unittest.mock import patch

from hipace_utils import sources


def cells(chapter):
    return json.loads(sources.notebook_path(chapter).read_bytes())["cells"]


def code(chapter):
    return ["".join(cell["source"]) for cell in cells(chapter) if cell["cell_type"] == "code"]


def run(sources, namespace):
    """The charts are kept in `figures`, by name, in place of being drawn."""
    figures = namespace.setdefault("figures", {})
    with patch("hipace_utils.report.show", lambda chart, name, *_: figures.update({name: chart})):
        for source in sources:
            namespace.setdefault("In", []).append(source)
            exec(source, namespace)
    return namespace
