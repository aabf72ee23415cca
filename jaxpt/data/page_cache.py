"""Pages of files in a bucket, kept on local disk up to a limit. All processes share them.

A page is a file that ends with its own checksum. Any may be deleted at any time, and is then
fetched again.
"""

import contextlib
import functools
import os
import pathlib
import queue
import threading
from collections.abc import Callable

from xxhash import xxh3_64_digest

from jaxpt.utils import cache_entries
from jaxpt.utils.files import CACHE_REMEDY, cache_dir, filling, make_folder

_CHECKSUM_BYTES = 8
_SLACK = 16  # the folder is listed each time that so small a part of the limit has been written
_BACKGROUND_THREADS = 8


def size_limit() -> int:
    return cache_entries.page_limit()


class PageCache:
    def __init__(self, folder: pathlib.Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self._lock = threading.Lock()
        self._allowance = 0  # bytes that may be written before the folder is listed again
        self._sources: dict[str, int] = {}

    def reserve(self, name: str, identity: str, size: int) -> None:
        """Checks that the disk has room for another source's pages, beside those of the others."""
        make_folder(self.folder, CACHE_REMEDY)
        cache_entries.hold(self.folder)
        if identity not in self._sources:
            needed = min(sum(self._sources.values()) + size, self.limit)
            present = sum(size for _, size, _ in self._pages())
            cache_entries.require_room(
                needed - present, f"Reading {name}", "lower JAXPT_STREAM_GB, "
            )
            self._sources[identity] = size

    def path(self, key: str) -> str:
        return f"{self.folder}/{key}"

    def touch(self, key: str) -> bool:
        """Makes a page the last to be evicted. False if it is not there."""
        try:
            os.utime(self.path(key))
        except OSError:
            return False
        return True

    def read(self, key: str) -> bytes | None:
        """A page, if it is there and intact."""
        try:
            stored = pathlib.Path(self.path(key)).read_bytes()
        except FileNotFoundError:
            return None
        self.touch(key)
        content = stored[:-_CHECKSUM_BYTES]
        return content if xxh3_64_digest(content) == stored[-_CHECKSUM_BYTES:] else None

    def write(self, key: str, content: bytes) -> None:
        draft = f"{self.path(key)}.{os.getpid()}-{threading.get_ident()}"
        size = len(content) + _CHECKSUM_BYTES
        with self._lock, filling(self.folder, CACHE_REMEDY):
            if size > self._allowance:
                self._evict(max(size, self.limit // _SLACK))
            self._allowance -= size
            with contextlib.suppress(FileNotFoundError):  # another process has evicted the draft
                pathlib.Path(draft).write_bytes(content + xxh3_64_digest(content))
                os.replace(draft, self.path(key))

    def _pages(self) -> list[tuple[int, int, str]]:
        """The time, size and path of each."""
        pages = []
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):
                if cache_entries.PAGE_NAME.fullmatch(entry.name):
                    pages.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        return pages

    def _evict(self, wanted: int) -> None:
        make_folder(self.folder, CACHE_REMEDY)
        room = self.limit - wanted
        for _, size, path in sorted(self._pages(), reverse=True):
            if (room := room - size) < 0:
                pathlib.Path(path).unlink(missing_ok=True)
        self._allowance = wanted


def page_cache() -> PageCache:
    return _shared(cache_dir() / cache_entries.PAGES, size_limit())


_shared = functools.cache(PageCache)


def in_background(work: Callable[[], object]) -> None:
    """For reading ahead. Its errors are dropped, since the read that needs the page meets them."""
    _background_queue().put(work)


@functools.cache
def _background_queue() -> "queue.Queue[Callable[[], object]]":
    """An executor's threads would keep the process from ending until the queue is empty."""
    waiting: queue.Queue[Callable[[], object]] = queue.Queue()

    def serve() -> None:
        while True:
            with contextlib.suppress(Exception):
                waiting.get()()
            waiting.task_done()

    for _ in range(_BACKGROUND_THREADS):
        threading.Thread(target=serve, name="jaxpt-read-ahead", daemon=True).start()
    return waiting
