"""Tokenises a corpus once, into a token store, and trains the tokenizers that do so.

Writing a store is parallel, and resumes after an interruption.
"""

import collections
import dataclasses
import functools
import hashlib
import pathlib
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from jaxpt.data.cache import folder_name, read_checksummed, write_checksummed
from jaxpt.data.corpus import Chunk, Corpus, stored_size
from jaxpt.data.derived import (
    Folder,
    ShardedFolder,
    derived_folder,
    over_chunks,
    preparation,
)
from jaxpt.data.paged_store import PagedStore
from jaxpt.data.passages import Excerpt
from jaxpt.data.token_store import ENDS as ENDS
from jaxpt.data.token_store import TokenStore as TokenStore
from jaxpt.data.token_store import map_array as map_array
from jaxpt.text.batches import utf8_size
from jaxpt.text.bpe import Bpe, ByteBpe, WordBpe
from jaxpt.text.framed import FramedTokenizer
from jaxpt.text.hf_settings import TOKENIZER_FILE
from jaxpt.text.subwords import SubwordTokenizer
from jaxpt.text.wordpiece import WordPiece, train_wordpiece
from jaxpt.text.words import chunks as cut_text
from jaxpt.utils.cache_entries import require_room
from jaxpt.utils.console import notice, progress
from jaxpt.utils.devices import core_count
from jaxpt.utils.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")
Tokenizer = TypeVar("Tokenizer", bound=SubwordTokenizer)

_MAX_THREADS = 8  # each holds an item's working memory

FORMAT = 1

_SHARD_BYTES = 1 << 22
_LONG_PIECE = 64  # tokens
_CHARACTERS_PER_WORD = 6  # with its space. Any other token is shorter.
_JOURNAL = ".journal.json"
_REMEMBERED_BYTES = 1 << 23  # of distinct pieces, with their offsets

_TRAINER_VERSION = 3  # raise it when a trainer's result changes
SAMPLE_CHARACTERS = 1 << 27
_SAMPLE_PER_TOKEN, _SMALLEST_SAMPLE, _SAMPLED_PASSAGE = 1 << 12, 1 << 24, 1 << 13  # characters

_BLANK_LINES = re.compile(r"\n(?:[ \t]*\n)+")
_END = b"\xff"  # stands for the end of a document, as it is no part of UTF-8

# The last byte of every kind of white space is among these.
_MAY_END_SPACE = np.zeros(256, bool)
_MAY_END_SPACE[[*range(0x21), *range(0x80, 0x8B), 0x9F, 0xA0, 0xA8, 0xA9, 0xAF]] = True


class Encoded(NamedTuple):
    """Some text's tokens, and sorted offsets within them."""

    tokens: np.ndarray
    line_ends: np.ndarray = np.zeros(0, np.int64)
    document_ends: np.ndarray = np.zeros(0, np.int64)
    words: list[str] | None = None  # if the tokens are indices into these


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How a kind of store is made. Its functions may be sent to other processes."""

    kind: str
    stored_form: bytes  # of the tokenizer, and of all else that decides the tokens
    dtype: str
    encode: Callable[[list[Chunk]], Encoded]
    # A shard ends within a document only between two chunks that this accepts.
    can_cut: Callable[[str, str], bool] = lambda before, after: True
    # The step that depends on the text before: it is told whether that has ended a document.
    frame: Callable[[Encoded, bool], Encoded] = lambda encoded, is_between_documents: encoded


# Subword tokenizers, and their stores.


def trained_bpe(
    corpus: Corpus,
    vocab_size: int,
    kind: type[ByteBpe | WordBpe] = ByteBpe,
    *,
    sampled: bool = True,
) -> Bpe:
    """A BPE tokenizer trained on the corpus or its sample, from the cache if it is there."""
    size = min(max(_SAMPLE_PER_TOKEN * vocab_size, _SMALLEST_SAMPLE), SAMPLE_CHARACTERS)
    return _trained(kind, kind.train, corpus, size if sampled else None, vocab_size=vocab_size)


def trained_wordpiece(
    corpus: Corpus, vocab_size: int, *, lowercase: bool, sampled: bool = True
) -> WordPiece:
    """A WordPiece tokenizer trained on the corpus or its sample, from the cache if it is there."""
    size = SAMPLE_CHARACTERS if sampled else None
    options = {"vocab_size": vocab_size, "lowercase": lowercase}
    return _trained(WordPiece, train_wordpiece, corpus, size, **options)


def _trained(
    kind: type[Tokenizer],
    train: Callable[..., Tokenizer],
    corpus: Corpus,
    size: int | None,
    **options: Any,
) -> Tokenizer:
    def build(folder: pathlib.Path) -> None:
        (folder / TOKENIZER_FILE).write_bytes(train(sample(corpus, size), **options).to_bytes())

    recipe = {
        "version": _TRAINER_VERSION,
        "kind": kind.__name__,
        "corpus": corpus.fingerprint(),
        **options,
        **({} if size else {"sampled": False}),
    }
    folder = derived_folder("tokenizer", recipe, build, corpus.parts)
    return kind.from_bytes((folder / TOKENIZER_FILE).read_bytes())


def sample(corpus: Corpus, characters: int | None) -> Iterable[str]:
    """All the texts or, if they exceed `characters`, passages picked by a hash of their place."""
    if characters is None:
        return over_chunks(corpus, "Gathering the text", lambda chunks: (c.text for c in chunks))
    sizes = over_chunks(corpus, "Counting", lambda chunks: [sum(len(c.text) for c in chunks)])
    bound = 2**64 * characters // max(sum(sizes), 1)

    def pick(chunks: Iterator[Chunk]) -> Iterator[str]:
        for text, _, (part, number) in chunks:
            passages = [text] if bound >= 2**64 else cut_text([text], _SAMPLED_PASSAGE)
            for place, passage in enumerate(passages):
                if xxh3_64_intdigest(b"%d %d %d" % (part, number, place)) < bound:
                    yield passage

    return over_chunks(corpus, f"Sampling {characters:,} characters", pick)


def subword_store(
    corpus: Corpus, tokenizer: Bpe, *, blank_lines_end_documents: bool = False
) -> TokenStore:
    """The corpus as BPE token ids, with any BOS token before each document and end-of-text after.

    With `blank_lines_end_documents`, the latter also takes the place of blank lines.
    """

    def encode_pieces(pieces: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
        tokens, lengths = tokenizer.encode_flat(piece.decode(errors="ignore") for piece in pieces)
        if _END in pieces:  # it has decoded to nothing
            end = pieces.index(_END)
            tokens, lengths[end] = np.insert(tokens, lengths[:end].sum(), tokenizer.end_of_text), 1
        return tokens.astype(_dtype(tokenizer)), lengths

    memo = _Memo(encode_pieces)

    def encode(chunks: list[Chunk]) -> Encoded:
        parts = []
        for chunk in chunks:
            texts = _BLANK_LINES.split(chunk.text) if blank_lines_end_documents else [chunk.text]
            parts.append((b"\n" + _END).join(text.encode() for text in texts))
            parts.append(_END * chunk.ends_document)
        return Encoded(memo.expand(_split(b"".join(parts), tokenizer.cut_before))[0])

    form = _stored_form(tokenizer) + bytes([blank_lines_end_documents])
    frame = _SubwordFrame(tokenizer)
    encoding = Encoding("subwords", form, _dtype(tokenizer), encode, tokenizer.can_cut, frame)
    return open_store(stored_tokens(corpus, encoding))


class _SubwordFrame:
    def __init__(self, tokenizer: Bpe) -> None:
        self._tokenizer = tokenizer

    @functools.cached_property
    def _ends_line(self) -> np.ndarray:
        ids = range(self._tokenizer.vocab_size)
        ends_line = np.array(["\n" in self._tokenizer.decode([i]) for i in ids])
        ends_line[self._tokenizer.end_of_text] = True
        return ends_line

    def __call__(self, encoded: Encoded, is_between_documents: bool) -> Encoded:
        # A document that is empty, such as the one after a file's last blank line, is dropped.
        is_end = encoded.tokens == self._tokenizer.end_of_text
        tokens = encoded.tokens[~(is_end & np.append(is_between_documents, is_end[:-1]))]
        document_ends = np.flatnonzero(tokens == self._tokenizer.end_of_text) + 1
        ends = np.flatnonzero(self._ends_line[tokens]) + 1, document_ends
        if not (start := self._tokenizer.start):
            return Encoded(tokens, *ends)
        firsts = np.append(np.zeros(int(is_between_documents), int), document_ends)
        firsts = np.repeat(firsts[firsts < len(tokens)], len(start))
        tokens = np.insert(tokens, firsts, np.resize(start, len(firsts)))
        line_ends, document_ends = (own + firsts.searchsorted(own) for own in ends)
        return Encoded(tokens, line_ends, document_ends)


class _Memo:
    """Encodes each distinct piece of a shard once, unless a recent shard had it too."""

    def __init__(self, encode: Callable[[list[Any]], tuple[np.ndarray, np.ndarray]]) -> None:
        self._encode = encode
        self._known: tuple[pa.Array, np.ndarray, np.ndarray] | None = None  # threads swap it whole

    def expand(self, pieces: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """As the function `expand`."""
        pieces = pieces.dictionary_encode()
        distinct = pieces.dictionary
        known, tokens, lengths = self._known or (distinct[:0], *self._encode([]))
        found = pc.index_in(known, distinct).fill_null(-1).to_numpy()
        places = np.full(len(distinct), -1, np.int32)
        places[found[found >= 0]] = np.flatnonzero(found >= 0)
        new = distinct.filter(is_new := places < 0)
        places[is_new] = len(known) + np.arange(len(new))
        new_tokens, new_lengths = self._encode(new.to_numpy(zero_copy_only=False).tolist())
        known = pa.concat_arrays([known, new])
        tokens, lengths = np.append(tokens, new_tokens), np.append(lengths, new_lengths)
        self._known = (known, tokens, lengths) if known.nbytes < _REMEMBERED_BYTES else None
        return expand(places[pieces.indices.to_numpy()], tokens, lengths)


def _split(text: bytes, cut_before: str) -> pa.Array:
    """Cuts around each `_END`, and at any of `cut_before` that follows something visible."""
    codes = np.frombuffer(text, np.uint8)
    before, after = codes[:-1], codes[1:]
    ends = np.flatnonzero(codes == _END[0])
    is_cut = np.zeros(len(after), bool)
    for space in cut_before:
        is_cut |= after == ord(space)
    spaces = np.flatnonzero(is_cut)
    is_cut[spaces[_MAY_END_SPACE[before[spaces]]]] = False
    is_cut[ends[ends > 0] - 1] = is_cut[ends[ends < len(is_cut)]] = True
    offsets = np.concatenate([[0], np.flatnonzero(is_cut) + 1, [len(text)]]).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)


def wordpiece_store(corpus: Corpus, tokenizer: FramedTokenizer) -> TokenStore:
    """The corpus as the ids of each line. A blank line, a record or a file ends a document."""
    memo, separator = _Memo(tokenizer.encode_flat), " " if tokenizer.splits_at_spaces else "\n"

    def encode(chunks: list[Chunk]) -> Encoded:
        lines = split_lines(chunks)
        if not tokenizer.splits_at_spaces:  # then it may have tokens for a blank line's spaces
            is_blank = np.array(pc.utf8_is_space(lines))
            is_blank[[0, -1]] = False  # these may be parts of lines
            lines = pc.if_else(is_blank, "", lines)
        lines = pc.split_pattern(lines, separator)
        tokens, offsets = memo.expand(lines.values)
        return Encoded(tokens, *line_and_document_ends(lines, offsets))

    form = _stored_form(tokenizer)
    encoding = Encoding("wordpieces", form, _dtype(tokenizer), encode, tokenizer.can_cut)
    return open_store(stored_tokens(corpus, encoding))


def _dtype(tokenizer: SubwordTokenizer) -> str:
    return "uint16" if tokenizer.vocab_size <= 1 << 16 else "int32"


def _stored_form(tokenizer: SubwordTokenizer) -> bytes:
    return b"".join(tokenizer.to_assets().values())


# Writing a store of any kind.


def stored_tokens(
    corpus: Corpus,
    encoding: Encoding,
    make_writer: Callable[[pathlib.Path], "StoreWriter"] | None = None,
) -> Folder:
    """The folder of a corpus's store. It is written if it is neither prepared nor in the cache."""
    fingerprint = corpus.fingerprint()

    def build(draft: pathlib.Path) -> None:
        written = sum(file.stat().st_size for file in draft.iterdir())
        remedy = "prepare it into a bucket with `jaxpt data prepare`, "
        require_room(_least_size(corpus, encoding) - written, f"The store of {corpus.name}", remedy)
        try:
            writer = make_writer(draft) if make_writer else StoreWriter(draft, encoding.dtype)
            tokenise(corpus, writer, encoding)
        finally:
            if corpus.fingerprint() != fingerprint:
                (draft / _JOURNAL).unlink(missing_ok=True)
                raise UserError(f"{corpus.name} changed while it was read. Run the command again.")

    digest = hashlib.sha256(encoding.stored_form).hexdigest()
    recipe = {"format": FORMAT, "corpus": fingerprint, "tokenizer": digest}
    if job := preparation(corpus):
        return job.tokenise(folder_name(encoding.kind, recipe), corpus, encoding)
    return derived_folder(encoding.kind, recipe, build, corpus.parts)


def _least_size(corpus: Corpus, encoding: Encoding) -> int:
    """A low estimate of a store's bytes. The size of a table's file says little of its text."""
    if isinstance(corpus, Excerpt):
        characters = corpus.characters
    else:
        parts = corpus.parts if type(corpus) is Corpus else []
        characters = sum(stored_size(part) for part in parts if part.kind == "text")
    return characters // _CHARACTERS_PER_WORD * np.dtype(encoding.dtype).itemsize


def open_store(
    folder: Folder, local: type[TokenStore] = TokenStore, paged: type[PagedStore] = PagedStore
) -> Any:
    if not isinstance(folder, ShardedFolder):
        return local(folder)
    (tokens,) = (file for file in folder.iterdir() if file.name.startswith("tokens."))
    line_ends, document_ends = ((folder / name).array() for name in ENDS)
    store = paged(tokens.array(), line_ends, document_ends, folder.name)
    store.folder = folder
    return store


class Extent(NamedTuple):
    """A store's length, and its last line end and document end."""

    length: int = 0
    line_end: int = 0
    document_end: int = 0

    @staticmethod
    def of(encoded: Encoded) -> "Extent":
        """An end is -1 if there is none."""
        ends = (int(e.max(initial=-1)) for e in (encoded.line_ends, encoded.document_ends))
        return Extent(len(encoded.tokens), *ends)

    @property
    def is_between_documents(self) -> bool:
        return self.document_end == self.length

    def followed_by(self, more: "Extent") -> "Extent":
        pairs = zip(self, more, strict=True)
        return Extent(*(own if added < 0 else self.length + added for own, added in pairs))

    def new_ends(self, encoded: Encoded) -> Iterator[np.ndarray]:
        """The store's offsets for what comes next. Empty lines and documents are dropped."""
        for last, offsets in zip(self[1:], encoded[1:3], strict=True):
            ends = offsets.astype(np.int64) + self.length
            yield ends[np.diff(ends, prepend=last) > 0]


class StoreWriter:
    """Appends to an unfinished store. It resumes from its last checkpoint if that is intact."""

    def __init__(self, folder: pathlib.Path, dtype: str, extra_files: Iterable[str] = ()) -> None:
        self.folder = folder
        self._dtype = dtype
        self._names = [f"tokens.{dtype}", *ENDS, *extra_files]
        self._journal = folder / _JOURNAL
        try:
            self._restore(read_checksummed(self._journal))
        except (ValueError, KeyError):
            nothing = [0, hashlib.sha256().hexdigest()]
            self._restore({"place": [0, 0], "files": dict.fromkeys(self._names, nothing)})

    def _restore(self, journal: dict[str, Any]) -> None:
        self._digests = {}
        for name in self._names:
            size, expected = journal["files"][name]
            with open(self.folder / name, "a+b") as file:
                file.truncate(size)
                file.seek(0)
                self._digests[name] = hashlib.file_digest(file, "sha256")
            if self._digests[name].hexdigest() != expected:
                raise ValueError(f"{name} is damaged")
        self.place: tuple[int, int] = tuple(journal["place"])
        last_ends = (int(map_array(self.folder / name)[-1:].sum()) for name in ENDS)
        self.extent = Extent(len(map_array(self.folder / self._names[0])), *last_ends)

    def write(self, name: str, content: Any) -> None:
        with open(self.folder / name, "ab") as file:
            file.write(content)
        self._digests[name].update(content)

    def append(self, tokens: np.ndarray, line_ends: np.ndarray, document_ends: np.ndarray) -> None:
        """Takes sorted offsets within `tokens`. Empty lines and documents are dropped."""
        encoded = Encoded(tokens, line_ends, document_ends)
        for name, ends in zip(ENDS, self.extent.new_ends(encoded), strict=True):
            self.write(name, ends)
        self.write(self._names[0], np.ascontiguousarray(tokens, self._dtype))
        self.extent = self.extent.followed_by(Extent.of(encoded))

    def add(self, encoded: Encoded) -> None:
        self.append(encoded.tokens, encoded.line_ends, encoded.document_ends)

    def finish(self) -> None:
        """For a subclass, whose store has more files."""

    def checkpoint(self, place: tuple[int, int]) -> None:
        files = {
            name: [(self.folder / name).stat().st_size, digest.hexdigest()]
            for name, digest in self._digests.items()
        }
        write_checksummed(self._journal, {"place": place, "files": files})


def tokenise(corpus: Corpus, writer: StoreWriter, encoding: Encoding) -> None:
    """Encodes shards of the corpus on several threads, and saves them in order on this one."""
    if writer.extent.length:
        notice(f"Tokenising {corpus.name}: resuming after {writer.extent.length:,} tokens.")
    found = shards(corpus.chunks(writer.place), encoding.can_cut, shard_bytes())
    with progress("Tokenising") as bar:
        for encoded, place in map_in_threads(lambda s: (encoding.encode(s), s[-1].place), found):
            writer.add(encoding.frame(encoded, writer.extent.is_between_documents))
            writer.checkpoint(place)
            where = f"tokens, in file {place[0] + 1:,} of {len(corpus.parts):,}"
            bar.advance(writer.extent.length - bar.done, where)
    require_text(corpus, writer.extent.length)
    writer.finish()


def require_text(corpus: Corpus, tokens: int) -> None:
    if not tokens:
        raise UserError(f"There is no text in {corpus.name}. Give a corpus with words in it.")


def shard_bytes() -> int:
    return _SHARD_BYTES


def shards(
    chunks: Iterable[Chunk], can_cut: Callable[[str, str], bool], limit: int
) -> Iterator[list[Chunk]]:
    """Stored runs depend on these cuts: a blank line that one of them divides ends no document."""
    shard: list[Chunk] = []
    size = 0
    for chunk in chunks:
        if size >= limit and (shard[-1].ends_document or can_cut(shard[-1].text, chunk.text)):
            yield shard
            shard, size = [], 0
        shard.append(chunk)
        size += chunk_size(chunk)
    if shard:
        yield shard


def chunk_size(chunk: Chunk) -> int:
    # A short chunk costs more than its bytes, and beyond ASCII each byte may be a token.
    return 2 * utf8_size(chunk.text) - len(chunk.text) + 64


def expand(
    pieces: np.ndarray, tokens: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens of a text, and the offset in them of each piece's start and of the end.

    Text repeats itself, so only its distinct pieces are tokenised. `pieces` indexes those,
    and `tokens` holds theirs end to end, `lengths` of them for each.
    """
    counts = lengths.astype(np.int32)[pieces]
    offsets = np.zeros(len(pieces) + 1, np.int32)
    np.cumsum(counts, out=offsets[1:])
    starts = (np.cumsum(lengths) - lengths).astype(np.int32)
    if offsets[-1] > _LONG_PIECE * len(pieces):  # an index for each token would take more room
        found = zip(starts[pieces].tolist(), counts.tolist(), strict=True)
        return np.concatenate([tokens[start : start + count] for start, count in found]), offsets
    shifts = np.repeat(starts[pieces] - offsets[:-1], counts)
    return tokens[shifts + np.arange(len(shifts), dtype=np.int32)], offsets


def split_lines(chunks: list[Chunk]) -> pa.Array:
    """A shard's lines, with a blank one after each document."""
    text = "".join(c.text + "\n\n" if c.ends_document else c.text for c in chunks)
    return pc.split_pattern(pa.array([text]), "\n").values


def line_and_document_ends(lines: pa.Array, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From each line's list of pieces, and the pieces' offsets that `expand` gives."""
    # The first line may have begun in the last shard, and the last goes on in the next.
    line_ends = offsets[lines.offsets.to_numpy()[1:-1]]
    return line_ends, line_ends[1:][np.diff(line_ends) == 0]


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """A parallel `map`. Unlike `Executor.map`, it reads only as far ahead as it has threads."""
    threads = min(core_count(), _MAX_THREADS)
    pending: collections.deque[Future[Result]] = collections.deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # The garbage collector closes an abandoned stream in any thread, where a wait can deadlock.
        pool.shutdown(wait=False, cancel_futures=True)
