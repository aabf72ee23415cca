"""Parallel text, tokenised once, as flat arrays on local disk."""

import hashlib
import itertools
import pathlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxpt.core.errors import UserError
from jaxpt.core.method import Assets
from jaxpt.core.progress import progress
from jaxpt.data.cache import cached_folder
from jaxpt.data.parallel import Pair, ParallelText
from jaxpt.data.store import map_array
from jaxpt.data.threads import map_in_threads

Encode = Callable[[Sequence[str]], Sequence[Any]]  # sentences to their sequences of ids

_FORMAT = 1
_SHARD_PAIRS = 1 << 13
_TOKENS, _LENGTHS = "tokens.int32", "lengths.int32"


class PairStore:
    """Each source's ids, followed by its target's. A blank sentence has none."""

    def __init__(self, folder: pathlib.Path, name: str) -> None:
        self.name = name
        self._tokens = map_array(folder / _TOKENS)
        self.lengths = np.asarray(map_array(folder / _LENGTHS)).reshape(-1, 2)
        self._ends = np.cumsum(self.lengths, dtype=np.int64).reshape(-1, 2)

    def read(self, pairs: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """Ids (2, rows, width) and lengths (2, rows), the sources first. Padding is zeros."""
        ids, lengths = np.zeros((2, *shape), np.int32), np.zeros((2, shape[0]), np.int32)
        lengths[:, : len(pairs)] = self.lengths[pairs].T
        places = (self._ends[pairs] - self.lengths[pairs]).T[..., None] + np.arange(shape[1])
        real = np.arange(shape[1]) < lengths[..., None]
        ids[real] = self._tokens[places[real[:, : len(pairs)]]]
        return ids, lengths


def pair_store(text: ParallelText, encoders: tuple[Encode, Encode], assets: Assets) -> PairStore:
    """`assets` are the stored form of all that decides what the two encoders give."""

    def encode(shard: list[Pair]) -> tuple[np.ndarray, np.ndarray]:
        sides = [
            [ids if line.strip() else () for line, ids in zip(lines, to_ids(lines), strict=True)]
            for lines, to_ids in zip(zip(*shard, strict=True), encoders, strict=True)
        ]
        sentences = list(itertools.chain.from_iterable(zip(*sides, strict=True)))
        tokens = np.fromiter(itertools.chain.from_iterable(sentences), np.int32)
        return tokens, np.fromiter(map(len, sentences), np.int32)

    def build(folder: pathlib.Path) -> None:
        with (
            open(folder / _TOKENS, "wb") as token_file,
            open(folder / _LENGTHS, "wb") as length_file,
            progress("Tokenising pairs") as bar,
        ):
            for tokens, lengths in map_in_threads(encode, _shards(text)):
                token_file.write(tokens.tobytes())
                length_file.write(lengths.tobytes())
                bar.advance(len(lengths) // 2)
        if text.fingerprint() != fingerprint:
            raise UserError(f"{text.name} changed while it was read. Run the command again.")

    fingerprint = text.fingerprint()
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in assets.items()}
    recipe = {"format": _FORMAT, "text": fingerprint, "assets": digests}
    return PairStore(cached_folder("pairs", recipe, build), text.name)


def _shards(pairs: Iterable[Pair]) -> Iterable[list[Pair]]:
    rest = iter(pairs)
    return iter(lambda: list(itertools.islice(rest, _SHARD_PAIRS)), [])
