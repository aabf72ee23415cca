"""Language-model batches: windows of a token store, each with the token that follows it."""

from collections.abc import Iterator

import numpy as np
from ml_collections import ConfigDict

from jaxpt.core.errors import UserError
from jaxpt.core.method import Batch, Dataset
from jaxpt.data.order import permute, shuffled_examples
from jaxpt.data.store import TokenStore


class Windows(Dataset):
    """Batches of `inputs`, `targets` and `mask`, each (examples, `data.length`).

    Without a validation store, a seeded `data.valid_share` of the windows is held out.
    """

    def __init__(self, config: ConfigDict, train: TokenStore, valid: TokenStore | None) -> None:
        super().__init__(config)
        self._train, self._valid, self._length = train, valid, config.data.length
        self._windows = self._window_count(train)
        self._held_out = 0
        if valid is None and config.data.valid_share:
            wanted = max(round(config.data.valid_share * self._windows), 1)
            self._held_out = min(wanted, config.data.valid_limit, self._windows - 1)
        self.examples = self._windows - self._held_out

    def _window_count(self, store: TokenStore) -> int:
        if len(store) < 2:
            raise UserError("The text has fewer than two tokens. Give a longer one.")
        return -(-(len(store) - 1) // self._length)

    def _split_order(self, places: np.ndarray) -> np.ndarray:
        """The windows in a seeded order whose first few are held out."""
        return permute(places, self._windows, self.config.seed, 0)

    def _read(self, store: TokenStore, windows: np.ndarray, rows: int) -> Batch:
        tokens = np.zeros((rows, self._length + 1), np.int32)
        mask = np.zeros((rows, self._length), bool)
        for row, start in enumerate(windows * self._length):
            piece = store.read(start, min(start + self._length + 1, len(store)))
            tokens[row, : len(piece)] = piece
            mask[row, : len(piece) - 1] = True
        return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "mask": mask}

    def batch(self, step: int, rows: range) -> Batch:
        return self.at(step * self.batch_size(step) + np.asarray(rows))

    def at(self, positions: np.ndarray) -> Batch:
        """The windows at some positions of the endless stream of epochs."""
        places = self._held_out + shuffled_examples(positions, self.examples, self.config.seed)
        return self._read(self._train, self._split_order(places), len(places))

    def tokens(self, batch: Batch) -> int:
        return int(batch["mask"].sum())

    def validation(self) -> Iterator[Batch]:
        if self._valid is None:
            store, windows = self._train, self._split_order(np.arange(self._held_out))
        else:
            store = self._valid
            windows = np.arange(min(self._window_count(store), self.config.data.valid_limit))
        rows = self.config.train.batch_size
        for start in range(0, len(windows), rows):
            yield self._read(store, windows[start : start + rows], rows)
