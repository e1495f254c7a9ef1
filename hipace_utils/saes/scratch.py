"""Training activations on disk, so that memory does not grow with the corpus."""

from collections.abc import Iterator
from os import SEEK_END
from tempfile import TemporaryFile

import numpy as np
import torch
from torch import Tensor

from hipace_utils import cache

_BLOCK_ROWS = 256
_BUFFER_BYTES = 2**27


class ScratchActivations:
    """Rows in bfloat16, in a nameless file that the system removes even after a kill."""

    def __init__(self, d_in: int) -> None:
        self.d_in, self.rows = d_in, 0
        with cache.writing():
            cache.root().mkdir(parents=True, exist_ok=True)
            self._file = TemporaryFile(dir=cache.root())  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def append(self, activations: Tensor) -> None:
        with cache.writing():
            self._file.seek(0, SEEK_END)
            self._file.write(activations.to("cpu", torch.bfloat16).view(torch.int16).numpy().data)
            self._file.flush()
        self.rows += len(activations)

    def read(self, start: int = 0, rows: int | None = None) -> Tensor:
        """The rows from `start` on, in the order in which they came: all, or at most `rows`."""
        found = np.empty((min(rows or self.rows, self.rows - start), self.d_in), np.int16)
        self._file.seek(int(start) * self.d_in * 2)
        self._file.readinto(found.data)
        return torch.from_numpy(found).view(torch.bfloat16)

    def batches(self, size: int, rng: np.random.Generator) -> Iterator[Tensor]:
        """Shuffled batches without end. Every row comes once in each pass."""
        blocks = max(1, _BUFFER_BYTES // (_BLOCK_ROWS * self.d_in * 2))
        left = torch.empty((0, self.d_in), dtype=torch.bfloat16)
        while True:
            starts = rng.permutation(np.arange(0, self.rows, _BLOCK_ROWS))
            for some in np.array_split(starts, -(-len(starts) // blocks)):
                rows = torch.cat([left, *(self.read(start, _BLOCK_ROWS) for start in sorted(some))])
                order = torch.from_numpy(rng.permutation(len(rows)))
                whole = len(rows) - len(rows) % size
                for first in range(0, whole, size):
                    yield rows.index_select(0, order[first : first + size])
                left = rows[order[whole:]]
