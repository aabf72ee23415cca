"""The work of `jaxpt data prepare`: the passes over the training text, spread over workers.

The first pass reads each file once, indexes its lines, and writes its chunks in blocks. Later
passes read the blocks, so that even a single file is shared out. How the work is cut into tasks
follows from the text alone, and a store is byte for byte the one that `store.tokenise` writes.
"""

import dataclasses
import functools
import hashlib
import itertools
import pathlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxpt.data import paged, passages, prepared, store
from jaxpt.data.cache import digest_of
from jaxpt.data.corpus import Chunk, Corpus, stored_size
from jaxpt.data.derived import ShardedFolder
from jaxpt.data.passages import Excerpt
from jaxpt.data.store import ENDS, Encoded, Encoding
from jaxpt.data.word_store import COUNTS, WORDS, Numbering
from jaxpt.data.workers import Results, Workers, dump, in_tasks, load
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import as_path, filling_temporary_folder, write_bytes
from jaxpt.utils.spool import in_groups

_BLOCK_CHARACTERS = 1 << 21
_MAX_TASK_BYTES = 1 << 27  # of text whose tokens a worker holds
_ITEMS_PER_TASK = 16
_KEPT_SHARD_BYTES = 1 << 26


class Block(NamedTuple):
    path: str
    start: int  # in characters from the start of the corpus
    stop: int
    document_start: int  # of its first chunk's document


@dataclasses.dataclass(frozen=True)
class _View:
    """A corpus within the blocks: some of their parts, or an excerpt of those."""

    parts: range
    start: int  # in characters
    excerpt: Excerpt | None

    def chunks(self, block: Block) -> Iterator[Chunk]:
        chunks = (
            Chunk(text, ends_document, (part - self.parts.start, number))
            for text, ends_document, part, number in load(block.path)
            if part in self.parts
        )
        if not self.excerpt:
            return chunks
        start, document_start = max(block.start, self.start), max(block.document_start, self.start)
        return self.excerpt.within(chunks, start, document_start)


class Preparation:
    """Fills `manifest.folders`, and writes their shards."""

    def __init__(self, manifest: prepared.Manifest, text: Corpus | None, workers: Workers) -> None:
        self.manifest, self._text, self._workers = manifest, text, workers
        self._work = as_path(manifest.folder) / prepared.WORK

    def _map(
        self, title: str, key: Any, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> Results:
        return self._workers.map(title, self._stage(title, key), function, items)

    def _stage(self, title: str, key: Any) -> Any:
        text = self._fingerprint
        return self._work / f"{title.split()[0].lower()}-{digest_of([title, text, key])[:16]}"

    @functools.cached_property
    def _fingerprint(self) -> str | None:
        return self._text.fingerprint() if self._text else None

    def reads(self, corpus: Corpus) -> bool:
        return self._parts_of(corpus) is not None

    def _parts_of(self, corpus: Corpus) -> range | None:
        """Where a corpus lies in the training text."""
        text, count = self._text, len(corpus.parts)
        if (
            not text
            or type(corpus) not in (Corpus, Excerpt)
            or corpus.text_field != text.text_field
        ):
            return None
        firsts = (n for n, part in enumerate(text.parts) if part == corpus.parts[0])
        found = [n for n in firsts if text.parts[n : n + count] == corpus.parts]
        if isinstance(corpus, Excerpt) and found:  # a file may be listed twice
            found = [n for n in found if self._blocks[1][n] == corpus.part_starts[0]]
        return range(found[0], found[0] + count) if found else None

    # The first pass.

    @functools.cached_property
    def _read(self) -> Results:
        text, title = self._text, "Reading the text"
        assert text
        tasks = in_tasks([stored_size(part) for part in text.parts])
        read = functools.partial(_read_parts, text, str(self._stage(title, None)))
        results = self._map(title, None, read, tasks)
        if text.fingerprint() != self._fingerprint:
            self._stage(title, None).rmtree()
            raise UserError(f"{text.name} changed while it was read. Run the command again.")
        return results

    @functools.cached_property
    def _blocks(self) -> tuple[list[Block], list[int]]:
        """The blocks, and where each part starts."""
        blocks, starts = [], [0]
        for own, own_starts, _ in self._read:
            blocks += [Block(path, *(starts[-1] + n for n in places)) for path, *places in own]
            starts += (starts[-1] + own_starts[1:]).tolist()
        return blocks, starts

    def write_index(self, corpus: Corpus, folder: pathlib.Path) -> bool:
        """Joins the workers' indices into the one that `Lines` reads, if this is all the text."""
        if type(corpus) is not Corpus or not self._text or corpus.parts != self._text.parts:
            return False
        pieces = (load(path) for _, _, paths in self._read for path in paths)
        passages.join_indices(pieces, self._blocks[1], folder)
        return True

    # Later passes.

    def _view(self, corpus: Corpus) -> tuple[_View, list[Block]]:
        parts, (blocks, starts) = self._parts_of(corpus), self._blocks
        assert parts
        start, stop = starts[parts.start], starts[parts.stop]
        view = _View(parts, start, corpus if isinstance(corpus, Excerpt) else None)
        return view, [block for block in blocks if block.start < stop and block.stop > start]

    def _over_blocks(
        self, title: str, key: Any, corpus: Corpus, work: Callable[[Iterator[Chunk]], Any]
    ) -> Iterator[Any]:
        view, blocks = self._view(corpus)
        tasks = in_tasks([block.stop - block.start for block in blocks])
        results = self._map(
            title,
            [key, corpus.fingerprint()],
            lambda own: [work(view.chunks(block)) for block in own],
            [blocks[task.start : task.stop] for task in tasks],
        )
        return itertools.chain.from_iterable(results)

    def over_chunks(
        self, corpus: Corpus, name: str, work: Callable[[Iterator[Chunk]], Iterable[Any]]
    ) -> Iterator[Any]:
        found = self._over_blocks(name, None, corpus, lambda chunks: list(work(chunks)))
        return itertools.chain.from_iterable(found)

    def spread(
        self, name: Any, function: Callable[[Any], Any], items: Iterable[Any]
    ) -> Iterator[Any]:
        """`map`, for items that only this process can make."""
        title, paths = "Tokenising pairs", list[str]()
        for batch in in_groups(items, _ITEMS_PER_TASK):
            paths.append(f"{self._stage(title, name)}/items/{len(paths):05}")
            dump(paths[-1], batch)
        results = self._map(title, name, lambda path: list(map(function, load(path))), paths)
        return itertools.chain.from_iterable(results)

    def tokenise(self, name: str, corpus: Corpus, encoding: Encoding) -> ShardedFolder:
        """Workers encode their runs of chunks, and write them out once the offsets are known."""
        if name in self.manifest.folders:
            return ShardedFolder(self.manifest, name)
        view, blocks = self._view(corpus)
        measure = functools.partial(_measure, encoding.can_cut)
        runs = _runs(self._over_blocks("Measuring", name, corpus, measure), encoding.can_cut)
        encoded = self._stage("Tokenising", name) / "encoded"
        items = [
            (f"{encoded}/{number:05}", blocks[first : last + 1], skipped, count)
            for number, (first, last, skipped, count) in enumerate(runs)
        ]
        encode = functools.partial(_encode, view, encoding, store.shard_bytes())
        extent, numbering, counts = store.Extent(), Numbering(), np.zeros(0, np.int64)
        starts: list[tuple[int, Any, store.Extent]] = []
        for (path, *_), (extents, words, own_counts) in zip(
            items, self._map("Tokenising", name, encode, items), strict=True
        ):
            starts.append((len(starts), path, extent))
            extent = extent.followed_by(extents[extent.is_between_documents])
            if words is not None:
                dump(f"{path}.ids", ids := numbering.ids_of(words))
                counts = np.pad(counts, (0, len(numbering) - len(counts)))
                counts[ids] += own_counts
        store.require_text(corpus, extent.length)

        folder, page_bytes = f"{self.manifest.folder}/{name}", self.manifest.page_bytes
        write = functools.partial(_write_tokens, folder, page_bytes, encoding)
        shards = list(self._map("Writing shards", name, write, starts))
        files = {file: [own[file] for own in shards] for file in shards[0]}
        if len(numbering):
            for file, content in ((WORDS, numbering.stored()), (COUNTS, counts.tobytes())):
                files[file] = [_write_shard(f"{folder}/{file}", 0, content, page_bytes)]
        self.manifest.folders[name] = files
        if faulty := self.manifest.faulty_shard(name):  # an earlier attempt had written it
            self._stage("Writing shards", name).rmtree()
            raise UserError(f"{faulty} is missing or cut short. The same command writes it again.")
        return ShardedFolder(self.manifest, name)

    def keep(self, folder: pathlib.Path) -> None:
        """Copies a folder of the cache."""
        if folder.name in self.manifest.folders:
            return
        files = {}
        for path in sorted(set(folder.glob("[!.]*")) - {folder / "manifest.json"}):
            target = f"{self.manifest.folder}/{folder.name}/{path.name}"
            with open(path, "rb") as file:
                read = functools.partial(file.read, _KEPT_SHARD_BYTES)
                files[path.name] = [
                    _write_shard(target, number, content, self.manifest.page_bytes)
                    for number, content in enumerate(iter(read, b""))
                ]
        self.manifest.folders[folder.name] = files


# What the workers do.


def _read_parts(text: Corpus, stage: str, parts: range) -> tuple[list[Block], Any, list[str]]:
    """Blocks and the starts of parts, both counted from this task's start; and its index."""
    own = Corpus(text.parts[parts.start : parts.stop], text.text_field, download=False)
    blocks: list[Block] = []

    def chunks() -> Iterator[Chunk]:
        rows: list[Any] = []
        start = stop = first_document = document = 0
        for chunk in itertools.chain(own.chunks(), [None]):
            if rows and (chunk is None or stop - start >= _BLOCK_CHARACTERS):
                dump(path := f"{stage}/blocks/{parts.start}-{len(blocks)}", rows)
                blocks.append(Block(path, start, stop, first_document))
                rows, start, first_document = [], stop, document
            if chunk:
                part, number = chunk.place
                rows.append((chunk.text, chunk.ends_document, parts.start + part, number))
                stop += len(chunk.text)
                document = stop if chunk.ends_document else document
                yield chunk

    paths = list[str]()
    with filling_temporary_folder(), tempfile.TemporaryDirectory() as name:
        starts = passages.write_index(chunks(), len(parts), pathlib.Path(name))
        for piece in passages.index_pieces(pathlib.Path(name)):
            paths.append(f"{stage}/index/{parts.start}-{len(paths)}")
            dump(paths[-1], piece)
    return blocks, starts, paths


class _Measures(NamedTuple):
    """What `store.shards` would look at in a block."""

    sizes: np.ndarray
    may_end: np.ndarray  # whether a shard may end after each chunk but the last
    first: str
    last: Chunk


def _measure(can_cut: Callable[[str, str], bool], chunks: Iterator[Chunk]) -> _Measures | None:
    if not (found := list(chunks)):
        return None
    may_end = [a.ends_document or can_cut(a.text, b.text) for a, b in itertools.pairwise(found)]
    sizes = np.array([store.chunk_size(chunk) for chunk in found])
    return _Measures(sizes, np.array(may_end, bool), found[0].text, found[-1])


def _runs(
    blocks: Iterable[_Measures | None], can_cut: Callable[[str, str], bool]
) -> list[tuple[int, int, int, int]]:
    """Runs of `store.shards`'s shards: the first block, the last, chunks to skip, and to take."""
    starts, sizes = [], []  # of each shard: its block, chunk in that, and chunk in all
    size, count, last, limit, number = 0, 0, None, store.shard_bytes(), 0
    for number, block in enumerate(blocks):
        if block is None:
            continue
        if last is None:
            starts.append((number, 0, 0))
        may_begin = np.r_[
            bool(last and (last.ends_document or can_cut(last.text, block.first))), block.may_end
        ]
        before = np.r_[0, block.sizes.cumsum()]
        places, origin = np.flatnonzero(may_begin), -size
        while (at := np.searchsorted(before[places], origin + limit)) < len(places):
            chunk = int(places[at])
            starts.append((number, chunk, count + chunk))
            sizes.append(int(before[chunk] - origin))
            origin = before[chunk]
        size, count, last = int(before[-1] - origin), count + len(block.sizes), block.last
    tasks = in_tasks([*sizes, size], _MAX_TASK_BYTES) if starts else []
    starts.append((number, 0, count))
    edges = ((starts[task.start], starts[task.stop]) for task in tasks)
    return [(a[0], b[0], a[1], b[2] - a[2]) for a, b in edges]


def _encode(view: _View, encoding: Encoding, shard_bytes: int, item: Any) -> Any:
    """Stores a run's tokens. What precedes them is not known yet, so it measures both cases."""
    path, blocks, skipped, count = item
    chunks = itertools.chain.from_iterable(map(view.chunks, blocks))
    shards = store.shards(
        itertools.islice(chunks, skipped, skipped + count), encoding.can_cut, shard_bytes
    )
    whole = _joined(map(encoding.encode, shards))
    dump(path, whole._replace(words=None if whole.words is None else []))
    extents = [store.Extent.of(encoding.frame(whole, is_between)) for is_between in (False, True)]
    counts = None if whole.words is None else np.bincount(whole.tokens, minlength=len(whole.words))
    return extents, whole.words, counts


def _joined(shards: Iterable[Encoded]) -> Encoded:
    numbering, length, parts, has_words = Numbering(), 0, [], False
    for tokens, line_ends, document_ends, words in shards:
        if has_words := words is not None:
            tokens = numbering.ids_of(words or [])[tokens]
        parts.append((tokens, *(e.astype(np.int64) + length for e in (line_ends, document_ends))))
        length += len(tokens)
    tokens, line_ends, document_ends = map(np.concatenate, zip(*parts, strict=True))
    return Encoded(tokens, line_ends, document_ends, numbering.words() if has_words else None)


def _write_tokens(folder: str, page_bytes: int, encoding: Encoding, item: Any) -> dict[str, Any]:
    number, path, extent = item
    whole = encoding.frame(load(path), extent.is_between_documents)
    tokens = whole.tokens if whole.words is None else load(f"{path}.ids")[whole.tokens]
    arrays = np.ascontiguousarray(tokens, encoding.dtype), *extent.new_ends(whole)
    return {
        file: _write_shard(f"{folder}/{file}", number, array.tobytes(), page_bytes)
        for file, array in zip((f"tokens.{encoding.dtype}", *ENDS), arrays, strict=True)
    }


def _write_shard(file: str, number: int, content: bytes, page_bytes: int) -> list[Any]:
    """Its line of the manifest."""
    path, pages = prepared.shard_path(file, number), paged.page_checksums(content, page_bytes)
    write_bytes(path, content)
    write_bytes(path + prepared.CHECKSUMS_SUFFIX, pages)
    return [len(content), *(hashlib.sha256(one).hexdigest() for one in (content, pages))]
