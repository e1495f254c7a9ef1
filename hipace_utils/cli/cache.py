"""`hipace cache`: show what the cache holds, or clear it."""

from collections.abc import Sequence

from hipace_utils import cache
from hipace_utils.errors import unknown


def main(action: str, steps: Sequence[str]) -> None:
    held = cache.contents()
    for step in steps:
        if step not in held:
            raise unknown("cached step", step, held)
    print(f"Cache: {cache.root()}")
    total = 0.0
    for step in steps or held:
        total += (
            size := sum(f.stat().st_size for files in held[step].values() for f in files) / 1e6
        )
        print(f"  {step:<16}{len(held[step]):>6} entries{size:>10.1f} MB")
        for entry, files in held[step].items():
            if action == "clear" and not cache.remove(entry, files):
                print(f"  kept {entry.name}, which another run is writing")
    print(f"{'Cleared' if action == 'clear' else 'Total'}: {total:.1f} MB")
    print("Downloaded models are in Hugging Face's own cache; see `hf cache ls`.")
