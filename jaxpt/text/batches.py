"""Batches of texts by their bytes, since a tokenizer needs about a hundred times a text's size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")

BATCH_BYTES = 1 << 17
_OVERHEAD = 64  # a short text costs more than its bytes


def utf8_size(text: str | Sequence[str]) -> int:
    """The bytes of a text, or of its words."""
    if not isinstance(text, str):
        return len(text) + utf8_size("".join(text))
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


def by_bytes(
    items: Iterable[Item], size: Callable[[Any], int] = utf8_size, limit: int = BATCH_BYTES
) -> Iterator[list[Item]]:
    """The items in order. A batch ends with the one that takes it to `limit` bytes."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += size(item) + _OVERHEAD
        if total >= limit:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
