"""Sentence pairs, tokenised once into a store, and batched by length."""

import hashlib
import itertools
import math
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxpt.data.datasets import BlockShuffle, permute, shuffle_buffer
from jaxpt.data.derived import Folder, ShardedFile, derived_folder, preparation, whole_array
from jaxpt.data.pair_split import PairSplit
from jaxpt.data.parallel import Pair, ParallelText
from jaxpt.data.store import map_array, map_in_threads
from jaxpt.method import Assets, Batch, Dataset
from jaxpt.methods.configs import TranslationConfig
from jaxpt.sharding import current_shard_count
from jaxpt.text.batches import by_bytes
from jaxpt.utils.console import progress, warn
from jaxpt.utils.errors import UserError
from jaxpt.utils.padding import padded_lengths

Encode = Callable[[Sequence[str]], Sequence[Any]]  # sentences to their sequences of ids

_STORE_FORMAT = 1
_TOKENS_FILE, _LENGTHS_FILE = "tokens.int32", "lengths.int32"
_SHARD_BYTES = 1 << 21
_VALIDATION_BUCKETS = 2  # validation is short, so compiling costs more than padding


class PairStore:
    """Tokenised pairs on disk: each source's ids, then its target's. A blank side has none."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.name = name
        tokens = folder / _TOKENS_FILE
        self._tokens = tokens.array() if isinstance(tokens, ShardedFile) else map_array(tokens)
        self.lengths = whole_array(folder / _LENGTHS_FILE).reshape(-1, 2)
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
    """Tokenises the pairs into the cache. `assets` must determine what the encoders give."""

    def encode(shard: list[Pair]) -> tuple[np.ndarray, np.ndarray]:
        sides = [
            [ids if line.strip() else () for line, ids in zip(lines, to_ids(lines), strict=True)]
            for lines, to_ids in zip(zip(*shard, strict=True), encoders, strict=True)
        ]
        sentences = list(itertools.chain.from_iterable(zip(*sides, strict=True)))
        tokens = np.fromiter(itertools.chain.from_iterable(sentences), np.int32)
        return tokens, np.fromiter(map(len, sentences), np.int32)

    def build(folder: pathlib.Path) -> None:
        shards, job = by_bytes(text, limit=_SHARD_BYTES), preparation()
        encoded = job.spread(recipe, encode, shards) if job else map_in_threads(encode, shards)
        with (
            open(folder / _TOKENS_FILE, "wb") as token_file,
            open(folder / _LENGTHS_FILE, "wb") as length_file,
            progress("Tokenising pairs") as bar,
        ):
            for tokens, lengths in encoded:
                token_file.write(tokens.tobytes())
                length_file.write(lengths.tobytes())
                bar.advance(len(lengths) // 2)
        if text.fingerprint() != fingerprint:
            raise UserError(f"{text.name} changed while it was read. Run the command again.")

    fingerprint = text.fingerprint()
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in assets.items()}
    recipe = {"format": _STORE_FORMAT, "text": fingerprint, "assets": digests}
    return PairStore(derived_folder("pairs", recipe, build, text.prepared_parts), text.name)


def usable_pairs(store: PairStore, max_length: int) -> np.ndarray:
    pairs = np.flatnonzero((store.lengths.min(1) > 0) & (store.lengths.max(1) <= max_length))
    if not len(pairs):
        raise UserError(
            f"{store.name} has no usable pair: {_skipped(store, max_length)}. Give sentences with "
            "their translations, or raise data.max_length."
        )
    return pairs


def _skipped(store: PairStore, max_length: int) -> str:
    is_empty = store.lengths.min(1) == 0
    too_long = ~is_empty & (store.lengths.max(1) > max_length)
    return (
        f"{is_empty.sum():,} with an empty side and {too_long.sum():,} longer than "
        f"data.max_length={max_length} tokens"
    )


class _Bucket(NamedTuple):
    pairs: np.ndarray
    rows: int
    width: int

    @property
    def batches(self) -> int:
        return -(-len(self.pairs) // self.rows)


class PairBatches(Dataset):
    """Batches of pairs of similar length, each with about the same number of tokens.

    An epoch has every pair once, `train.batch_size` to a batch on average. Without a `split`, the
    seed decides which pairs are held out.
    """

    config: TranslationConfig
    prefetch = True

    def __init__(
        self,
        config: TranslationConfig,
        train: PairStore,
        valid: PairStore | None,
        split: PairSplit | None = None,
        own: range | None = None,
        own_valid: range | None = None,
    ) -> None:
        """The last two are a source's pairs in a mixture, to train on and to be scored on."""
        super().__init__(config)
        data, pairs = config.data, self._usable(train)
        if split:
            held_out = self._usable(valid) if valid else pairs
            held_out, pairs = held_out[split.validation[held_out]], pairs[split.training[pairs]]
        elif valid is None:
            count = min(math.ceil(data.valid_share * len(pairs)), data.valid_limit, len(pairs) - 1)
            places = permute(np.arange(count), len(pairs), config.seed, 0)
            held_out, pairs = pairs[places], np.delete(pairs, places)
        else:
            held_out = self._usable(valid)[: data.valid_limit]
        pairs, held_out = _within(pairs, own), _within(held_out, own_valid)
        if not len(pairs):
            what = train.name if own is None else f"One of {train.name}"
            raise UserError(f"{what} has no pair to train on. Raise data.max_length.")
        self._train, self._valid, self.examples = train, valid or train, len(pairs)
        self.held_out = held_out

        widths = self._widths(train, pairs, data.buckets)
        positions = config.train.batch_size * widths.mean()
        self._buckets = _buckets(pairs, widths, positions)
        widths = self._widths(self._valid, held_out, _VALIDATION_BUCKETS)
        self._valid_buckets = _buckets(held_out, widths, positions)
        self._firsts = np.cumsum([0, *(bucket.batches for bucket in self._buckets)])
        self._steps_per_epoch = int(self._firsts[-1])
        # In a large corpus the buckets go through their pairs side by side, a buffer at a time.
        self._buffer = shuffle_buffer(config, int(train.lengths[pairs].sum()), len(pairs))
        times = [(np.arange(bucket.batches) + 0.5) / bucket.batches for bucket in self._buckets]
        self._slots = np.argsort(np.concatenate(times), kind="stable")

    def _usable(self, store: PairStore) -> np.ndarray:
        longest = self.config.data.max_length
        pairs = usable_pairs(store, longest)
        if skipped := len(store.lengths) - len(pairs):
            warn(
                f"{store.name}: skipping {skipped:,} of {len(store.lengths):,} pairs, "
                f"{_skipped(store, longest)}."
            )
        return pairs

    def _widths(self, store: PairStore, pairs: np.ndarray, max_buckets: int) -> np.ndarray:
        lengths = store.lengths[pairs].max(1)
        if not len(pairs):
            return lengths
        # cuDNN's attention takes only even lengths.
        longest = self.config.data.max_length
        return padded_lengths(lengths, 1, max_buckets, longest, multiple=2)

    def steps_for(self, epochs: float) -> int:
        return math.ceil(epochs * self._steps_per_epoch)

    def _place(self, step: int) -> tuple[int, _Bucket, int]:
        """A step's epoch, its bucket, and which of the bucket's batches it takes."""
        epoch, place = divmod(step, self._steps_per_epoch)
        if self._buffer:
            slot = self._slots[place]
        else:
            (slot,) = permute(np.array([place]), self._steps_per_epoch, self.config.seed, 1, epoch)
        index = np.searchsorted(self._firsts, slot, "right") - 1
        return epoch, self._buckets[index], int(slot - self._firsts[index])

    def batch_size(self, step: int) -> int:
        return rows_for_devices(self._place(step)[1].rows)

    def batch(self, step: int, rows: range) -> Batch:
        epoch, bucket, number = self._place(step)
        # The pairs are dealt out evenly, so that no batch is left with only a few.
        size, seed = len(bucket.pairs), self.config.seed
        if self._buffer:
            places = np.arange(*(size * n // bucket.batches for n in (number, number + 1)))
            buffer = max(self._buffer * size // self.examples // len(self._buckets), 1)
            order = BlockShuffle(size, seed, buffer)(epoch * size + places[rows.start : rows.stop])
        else:
            places = np.arange(number, size, bucket.batches)[rows.start : rows.stop]
            order = permute(places, size, seed, 2, epoch, bucket.width)
        return as_batch(*self._train.read(bucket.pairs[order], (len(rows), bucket.width)))

    def tokens(self, batch: Batch) -> int:
        return int(batch["source_length"].sum() + batch["target_length"].sum())

    def validation(self) -> Iterator[Batch]:
        for pairs, rows, width in self._valid_buckets:
            for start in range(0, len(pairs), rows):
                shape = rows_for_devices(rows), width
                yield as_batch(*self._valid.read(pairs[start : start + rows], shape))


def _within(pairs: np.ndarray, own: range | None) -> np.ndarray:
    return pairs if own is None else pairs[(own.start <= pairs) & (pairs < own.stop)]


def _buckets(pairs: np.ndarray, widths: np.ndarray, positions: float) -> list[_Bucket]:
    buckets = []
    for width in np.unique(widths).tolist():
        members = pairs[widths == width]
        rows = round_count(min(positions / width, len(members) * 1.07))  # rounding may lose 6%
        buckets.append(_Bucket(members, rows, width))
    return buckets


def round_count(count: float, multiple: int = 1) -> int:
    """A near number with four significant bits, which can be halved into micro-batches."""
    multiple = max(1 << max(int(count).bit_length() - 4, 0), multiple)
    return max(round(count / multiple), 1) * multiple


def as_batch(ids: np.ndarray, lengths: np.ndarray) -> Batch:
    """Both sides have one width. Spare rows have length 0."""
    return {
        "source": ids[0],
        "source_length": lengths[0],
        "target": ids[1],
        "target_length": lengths[1],
    }


def rows_for_devices(rows: int) -> int:
    """Spare rows make a batch divide among the devices, so its pairs do not depend on the mesh."""
    return rows + -rows % current_shard_count("batch")
