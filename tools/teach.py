"""`make teach`: working copies of the lesson and the proofs. One with notes in it is left alone."""

import sys
from pathlib import Path

from hipace_utils import sources
from hipace_utils.errors import HipaceError
from hipace_utils.keys import file_digest
from hipace_utils.outputs import Outputs

# Untouched copies from release 0.1, which kept no record of them, and which no longer run.
_RELEASED = ("10850d494063a8168cc1", "b6c2f20253a51488ed80")


def copy_lesson(folder: Path) -> None:
    for source in map(sources.notebook_path, ("theory", "proof")):
        out = Outputs(folder, [], overwrite=True)
        copy = out.folder / source.name
        if not copy.exists() or out.intact([copy.name]) or file_digest(copy) in _RELEASED:
            out.write(source.name, source)
        else:
            print(f"Keeping your {copy}. Rename it to get a fresh copy.")


if __name__ == "__main__":
    try:
        copy_lesson(Path(sys.argv[1]))
    except HipaceError as error:
        sys.exit(str(error))
