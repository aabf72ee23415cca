"""fastText's `.bin`: arguments, a dictionary, the input matrix and the output matrix.

Versions 11 and 12 open with a magic number. Older files have none, and cannot be quantised.
"""

import struct
from typing import IO, Any

import numpy as np

from jaxpt.formats import word2vec as rows
from jaxpt.formats.word2vec import Source, cut_short
from jaxpt.methods.embeddings import SubwordVectors, WordEmbeddings, sum_ngrams
from jaxpt.models import WordVectors
from jaxpt.text.words import NgramHasher
from jaxpt.utils.console import progress
from jaxpt.utils.errors import UserError, require_choice
from jaxpt.utils.files import PathLike

_MAGIC = struct.pack("<i", 793712314)
_ARGUMENTS = struct.Struct("<12id")
# In the file's order and under the program's names, with its defaults.
_DEFAULTS: dict[str, Any] = {
    "dim": 100,
    "ws": 5,
    "epoch": 5,
    "minCount": 5,
    "neg": 5,
    "wordNgrams": 1,
    "loss": "ns",
    "model": "skipgram",
    "bucket": 0,
    "minn": 0,
    "maxn": 0,
    "lrUpdateRate": 100,
    "t": 1e-4,
}
_CODES = {"loss": ("hs", "ns", "softmax", "ova"), "model": ("cbow", "skipgram", "supervised")}
_LONGEST_NGRAM = 100  # far beyond any real model; hashing costs memory in proportion
_MAX_NGRAMS_PER_BYTE = 10  # of words and vectors
_LONGEST_RESPELT = 4096  # bytes; stray ones are hashed one at a time


def _arguments(packed: bytes) -> dict[str, Any] | None:
    """The training arguments, if the bytes can be those."""
    if len(packed) < _ARGUMENTS.size:
        return None
    settings = dict(zip(_DEFAULTS, _ARGUMENTS.unpack_from(packed), strict=True))
    for key, names in _CODES.items():
        if not 1 <= settings[key] <= len(names):
            return None
        settings[key] = names[settings[key] - 1]
    sound = settings["dim"] > 0 and settings["bucket"] >= 0 and settings["maxn"] <= _LONGEST_NGRAM
    return settings if sound else None


def is_fasttext(head: bytes) -> bool:
    return head.startswith(_MAGIC) or _arguments(head) is not None


def _unpack(source: Source, layout: str, place: str) -> tuple[Any, ...]:
    try:
        return struct.unpack(layout, source.take(struct.calcsize(layout)))
    except struct.error:
        raise cut_short(source.path, place) from None


def _damaged(source: Source, cause: str) -> UserError:
    return UserError(f"{source.path} is a damaged fastText model: {cause}. Copy it again.")


def _quantised(source: Source) -> UserError:
    return UserError(
        f"{source.path} is a quantised fastText model (.ftz), which is not supported. "
        "Use the .bin or .vec that it was made from."
    )


def _read_dictionary(source: Source, version: int) -> tuple[list[bytes], list[int]]:
    """The words and their counts, without a classifier's labels."""
    entries, words, labels, _ = _unpack(source, "<3iq", "in its header")
    (pruned,) = _unpack(source, "<q", "in its header") if version else (-1,)
    if pruned >= 0:
        raise _quantised(source)
    if words < 1 or labels < 0 or words + labels != entries:
        raise _damaged(source, f"{words:,} words and {labels:,} labels in {entries:,} entries")
    if source.left() < 10 * entries:
        raise cut_short(source.path, f"of the {entries:,} dictionary entries that it promises")
    names, counts = [], []
    for row in range(1, entries + 1):
        name, fields = source.take_until(b"\0"), source.take(9)
        if name is None or len(fields) < 9:
            raise cut_short(source.path, f"at row {row} of its {entries:,} dictionary entries")
        names.append(name)
        counts.append(struct.unpack_from("<q", fields)[0])
    return names[:words], counts[:words]


def _read_shape(source: Source, version: int, name: str) -> tuple[int, int]:
    place = f"before its {name} matrix"
    # Only the input's flag counts: `-qout` sets the output's in a model that is not quantised.
    if version and _unpack(source, "<?", place)[0] and name == "input":
        raise _quantised(source)
    return _unpack(source, "<2q", place)


def _read_matrix(source: Source, shape: tuple[int, int], name: str, keep: bool) -> np.ndarray:
    values, found, size = bytearray(), 0, 4 * shape[0] * shape[1]
    if (left := source.left()) < size:
        found = int(left)
    else:
        with progress("Reading vectors", size) as bar:
            for piece in source.pieces(size):
                found += len(piece)
                values += piece if keep else b""
                bar.advance(len(piece))
    if found < size:
        row = found // (4 * shape[1]) + 1
        raise cut_short(source.path, f"at row {row} of the {shape[0]:,} in its {name} matrix")
    return np.frombuffer(values, "<f4").reshape(-1, shape[1])


def read_fasttext(source: Source, max_words: int | None, lenient: bool) -> SubwordVectors:
    path, version = source.path, 0
    if source.peek(4) == _MAGIC:
        _, version = _unpack(source, "<2i", "in its header")
        if version not in (11, 12):
            raise UserError(
                f"{path} is in version {version} of fastText's format, and the versions up to 12 "
                "are supported. Use the model's .vec file."
            )
    settings = _arguments(*_unpack(source, f"{_ARGUMENTS.size}s", "in its header"))
    if settings is None:
        raise _damaged(source, "its training arguments are impossible")
    if settings["model"] == "supervised":
        lenient = True  # a classifier keeps every token that it saw, stray bytes included
        if version == 11:
            settings["maxn"] = 0  # those classifiers ignored the argument
    ngrams = NgramHasher(settings["minn"], settings["maxn"], settings["bucket"])

    raw_words, counts = _read_dictionary(source, version)
    shape = _read_shape(source, version, "input")
    if shape != (needed := (len(raw_words) + ngrams.buckets, settings["dim"])):
        raise _damaged(source, f"its input matrix has shape {shape}, not {needed}")
    words = rows.decode_words(path, raw_words[:max_words], lenient)
    inputs = _read_matrix(source, shape, "input", keep=True)
    shape = _read_shape(source, version, "output")
    if shape[0] < 0 or shape[1] != settings["dim"]:
        raise _damaged(source, f"its output matrix has shape {shape}")
    _read_matrix(source, shape, "output", keep=False)
    rows.require_finite(path, raw_words, inputs)

    if ngrams.buckets:
        _require_hashable(path, raw_words, words, ngrams, inputs)
    word_rows, ngram_rows = inputs[: len(words)], inputs[len(raw_words) :]
    kept = rows.first_occurrences(path, words)
    with np.errstate(over="ignore", invalid="ignore"):
        if lenient:
            _keep_vectors_of_respelt(raw_words, words, word_rows, ngram_rows, ngrams)
        model = SubwordVectors(
            np.array(words, object)[kept].tolist(),
            word_rows[kept],
            ngram_rows,
            ngrams,
            counts=np.array(counts[:max_words])[kept],
            settings=settings,
        )
    if (row := rows.first_non_finite(model.vectors)) is not None:
        raise _damaged(source, f"the n-grams of {model.words[row][:60]!r} add up to infinity")
    return model


def _require_hashable(
    path: PathLike,
    raw_words: list[bytes],
    words: list[str],
    ngrams: NgramHasher,
    inputs: np.ndarray,
) -> None:
    """Keeps the work of composing the words' vectors in proportion to the file."""
    characters, longest = sum(map(len, words)), max(map(len, words))
    count = (characters + 2 * len(words)) * min(ngrams.max_length, longest + 2)
    limit = _MAX_NGRAMS_PER_BYTE * (characters + inputs.nbytes) + (1 << 20)
    if count * max(1, inputs.shape[1] / 100) > limit:
        raise UserError(
            f"{path} has up to {count:,} n-grams in its words, far too many for a model of its "
            "size. Copy it again, or use the model's .vec file."
        )
    for row, (raw, word) in enumerate(zip(raw_words, words, strict=False), 1):
        if len(raw) > _LONGEST_RESPELT and word.encode() != raw:
            raise UserError(
                f"{path}, row {row}: a word of more than {_LONGEST_RESPELT:,} bytes is not UTF-8. "
                "Copy the file again, or stop before that row with --max-words."
            )


def _keep_vectors_of_respelt(
    raw_words: list[bytes],
    words: list[str],
    word_rows: np.ndarray,
    ngram_rows: np.ndarray,
    ngrams: NgramHasher,
) -> None:
    """A word with its bad bytes spelt out has other n-grams. Its own row makes up for that."""
    changed = [row for row, word in enumerate(words) if word.encode() != raw_words[row]]
    stored = [raw_words[row].decode(errors="surrogateescape") for row in changed]
    total, number = sum_ngrams(stored, ngram_rows, ngrams)
    vectors = (word_rows[changed] + total) / (number + 1)
    total, number = sum_ngrams([words[row] for row in changed], ngram_rows, ngrams)
    word_rows[changed] = vectors * (number + 1) - total


def _write_matrix(file: IO[bytes], *parts: np.ndarray) -> None:
    file.write(struct.pack("<?2q", False, sum(map(len, parts)), parts[0].shape[1]))
    for matrix in parts:
        for part in rows.slices_with_progress(matrix):
            file.write(matrix[part].astype("<f4").tobytes())


def write_fasttext(model: WordVectors, path: PathLike) -> None:
    """Writes version 12. Vectors without n-grams become a model with no buckets."""
    settings, inputs = dict(_DEFAULTS), [model.vectors]
    if isinstance(model, SubwordVectors):
        for key in model.settings:
            require_choice("A fastText setting", key, _DEFAULTS)
        if model.settings.get("model") != "supervised":  # a classifier's labels are not kept
            settings |= model.settings
        ngrams, inputs = model.ngrams, [model.word_rows, model.ngram_rows]
        settings["bucket"] = ngrams.buckets
        settings["minn"] = ngrams.min_length
        settings["maxn"] = ngrams.max_length if ngrams.buckets else 0
    settings["dim"] = model.dim
    for key, names in _CODES.items():
        require_choice(f"fastText's {key}", settings[key], names)
        settings[key] = names.index(settings[key]) + 1

    counts = model.counts if isinstance(model, WordEmbeddings) else None
    if counts is None:  # readers may sort by count, so these keep the order
        counts = np.arange(len(model), 0, -1)
    counts = np.clip(counts, 1, None).tolist()  # the program divides by them

    with rows.writing(model, path) as file:
        file.write(_MAGIC + struct.pack("<i", 12) + _ARGUMENTS.pack(*settings.values()))
        file.write(struct.pack("<3i2q", len(model), len(model), 0, min(sum(counts), 2**63 - 1), -1))
        entries = zip(model.words, counts, strict=True)
        file.write(b"".join(w.encode() + struct.pack("<xqb", count, 0) for w, count in entries))
        _write_matrix(file, *inputs)
        _write_matrix(file, _outputs(model))


def _outputs(model: WordVectors) -> np.ndarray:
    """A fastText run's output embeddings, from which gensim can train on. Others' are zero."""
    tables = model.weights() if isinstance(model, SubwordVectors) else {}
    return tables.get("outputs", np.broadcast_to(np.float32(0), model.vectors.shape))
