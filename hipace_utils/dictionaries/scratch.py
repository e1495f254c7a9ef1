"""Training activations on disk, so that memory does not grow with the corpus."""

from collections.abc import Iterator
from tempfile import TemporaryFile

import numpy as np
import torch
from torch import Tensor

from hipace_utils import cache

_BLOCK_ROWS = 256
_BUFFER_BYTES = 2**27


class ScratchActivations:
    """Rows in bfloat16, in a nameless file that the system removes even after a kill."""

    def __init__(self, d_model: int) -> None:
        self.d_model, self.rows = d_model, 0
        with cache.writing():
            cache.root().mkdir(parents=True, exist_ok=True)
            self._file = TemporaryFile(dir=cache.root())  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def append(self, activations: Tensor) -> None:
        with cache.writing():
            self._file.write(activations.to("cpu", torch.bfloat16).view(torch.int16).numpy().data)
            self._file.flush()
        self.rows += len(activations)

    def _read(self, left: Tensor, starts: np.ndarray) -> Tensor:
        """The rows `left`, followed by the blocks that begin at `starts`."""
        filled = len(left)
        buffer = np.empty((filled + len(starts) * _BLOCK_ROWS, self.d_model), dtype=np.int16)
        buffer[:filled] = left.view(torch.int16).numpy()
        for start in np.sort(starts):
            self._file.seek(int(start) * self.d_model * 2)
            filled += self._file.readinto(buffer[filled : filled + _BLOCK_ROWS].data) // (
                self.d_model * 2
            )
        return torch.from_numpy(buffer[:filled]).view(torch.bfloat16)

    def batches(self, size: int, rng: np.random.Generator) -> Iterator[Tensor]:
        """Shuffled batches without end. Every row comes once in each pass."""
        blocks = max(1, _BUFFER_BYTES // (_BLOCK_ROWS * self.d_model * 2))
        left = torch.empty((0, self.d_model), dtype=torch.bfloat16)
        while True:
            starts = rng.permutation(np.arange(0, self.rows, _BLOCK_ROWS))
            for some in np.array_split(starts, -(-len(starts) // blocks)):
                rows = self._read(left, some)
                order = torch.from_numpy(rng.permutation(len(rows)))
                whole = len(rows) - len(rows) % size
                for first in range(0, whole, size):
                    yield rows.index_select(0, order[first : first + size])
                left = rows[order[whole:]]
