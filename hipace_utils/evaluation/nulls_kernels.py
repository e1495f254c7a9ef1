"""The inner loops that deal children out to other families.

An *entry* is a place in a layout's list of children. `twin[e]` is the next entry with the same
word, in a cycle, so a word that is in one family is its own twin.
"""

import numpy as np

from hipace_utils.compiling import compiled

_RANDOM_TRIES = 50
_FRESH_STARTS = 20


@compiled
def _fits(entry: int, family: int, owners: np.ndarray, twin: np.ndarray, held: np.ndarray) -> bool:
    """Whether the entry's word is neither a child of `family` nor already in its new group."""
    other = twin[entry]
    while other != entry:
        if owners[other] == family or held[other] == family:
            return False
        other = twin[other]
    return owners[entry] != family


@compiled
def _repair(
    owners: np.ndarray, twin: np.ndarray, held: np.ndarray, rng: np.random.Generator
) -> bool:
    """Swap each misplaced entry with one that suits: a random one, or else the first found."""
    count, partner = len(owners), 0
    for entry in range(count):
        tries = 0
        while not _fits(entry, held[entry], owners, twin, held):
            if tries == _RANDOM_TRIES + count:
                return False
            partner = int(rng.random() * count) if tries < _RANDOM_TRIES else (partner + 1) % count
            if _fits(entry, held[partner], owners, twin, held) and _fits(
                partner, held[entry], owners, twin, held
            ):
                held[entry], held[partner] = held[partner], held[entry]
            tries += 1
    return True


@compiled
def deal(owners: np.ndarray, twin: np.ndarray, held: np.ndarray, rng: np.random.Generator) -> bool:
    """Fill `held` with a new family for each entry, keeping sizes. False if none is found."""
    for entry in range(len(owners)):
        held[entry] = owners[entry]
    for _ in range(_FRESH_STARTS):
        for entry in range(len(owners) - 1, 0, -1):
            other = int(rng.random() * (entry + 1))
            held[entry], held[other] = held[other], held[entry]
        if _repair(owners, twin, held, rng):
            return True
    return False


@compiled
def pick_unused(substitutes: np.ndarray, owners: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each entry, the column of its `wanted`-th substitute that its group does not yet hold."""
    columns = np.empty(len(owners), np.int64)
    first = 0
    for entry in range(len(owners)):
        first = first if owners[entry] == owners[first] else entry
        column, free = -1, -1
        while free < wanted[entry]:
            column, free = column + 1, free + 1
            for earlier in range(first, entry):
                free -= substitutes[earlier, columns[earlier]] == substitutes[entry, column]
        columns[entry] = column
    return columns
