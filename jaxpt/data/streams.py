"""Batches for truncated back-propagation: each row goes on where it stopped in the last batch."""

from collections.abc import Iterator

import numpy as np
from ml_collections import ConfigDict

from jaxpt.core.errors import UserError
from jaxpt.core.method import Batch, Dataset
from jaxpt.data.store import TokenStore


class Streams(Dataset):
    """Batches of `forward` and `backward`, (rows, `data.length` + 1), and their targets' `mask`.

    The text is a ring. The rows start evenly spaced on it, at a seeded turn, and read it in both
    directions. Without a validation store, the last `data.valid_share` of the text is held out.
    """

    def __init__(self, config: ConfigDict, train: TokenStore, valid: TokenStore | None) -> None:
        super().__init__(config)
        self._length = config.data.length
        most = config.data.valid_limit * self._length + 1
        self._text = train.tokens
        if valid is None:
            kept = len(train) - min(int(config.data.valid_share * len(train)), most)
            self._text, self._held_out = train.tokens[:kept], train.tokens[kept:]
        else:
            self._held_out = valid.tokens[:most]
        if len(self._text) < 2:
            raise UserError("The text has fewer than two tokens. Give a longer one.")
        self._turn = int(np.random.default_rng(config.seed).integers(len(self._text)))
        self.examples = -(-len(self._text) // self._length)

    def batch(self, step: int, rows: range) -> Batch:
        size = len(self._text)
        starts = self._turn + np.asarray(rows)[:, None] * size // self.batch_size(step)
        read = step * self._length + np.arange(self._length + 1)
        return {
            "forward": np.asarray(self._text[(starts + read) % size], np.int32),
            "backward": np.asarray(self._text[(starts - read) % size], np.int32),
            "mask": np.ones((len(rows), self._length), bool),
        }

    def tokens(self, batch: Batch) -> int:
        return int(batch["mask"].sum())

    def validation(self) -> Iterator[Batch]:
        """Every held-out token but the first is a target once, in each direction."""
        text, rows = np.asarray(self._held_out, np.int32), self.config.train.batch_size
        steps = -(-(len(text) - 1) // (rows * self._length))
        for step in range(steps):
            starts = (np.arange(rows)[:, None] * steps + step) * self._length
            read = starts + np.arange(self._length + 1)
            yield {
                "forward": text.take(read, mode="clip"),
                "backward": text[::-1].take(read, mode="clip"),
                "mask": read[:, 1:] < len(text),
            }
