"""`make teach`: working copies of the lesson and the proofs. One with notes in it is left alone."""

import sys
from pathlib import Path

from hipace_utils import sources
from hipace_utils.errors import HipaceError
from hipace_utils.outputs import Outputs


def copy_lesson(folder: Path) -> None:
    for source in map(sources.notebook_path, ("theory", "proof")):
        out = Outputs(folder, [])
        if out.intact([source.name]) or not (out.folder / source.name).exists():
            out.write(source.name, source)
        else:
            print(f"Keeping your {folder / source.name}. Rename it to get a fresh copy.")


if __name__ == "__main__":
    try:
        copy_lesson(Path(sys.argv[1]))
    except HipaceError as error:
        sys.exit(str(error))
