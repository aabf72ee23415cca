"""Opens a file of word vectors, whatever its name: the content says which format it is."""

import codecs
import re

import numpy as np

from jaxpt.data.readers import open_binary
from jaxpt.formats import word2vec as rows
from jaxpt.formats.fasttext import is_fasttext, read_fasttext
from jaxpt.formats.word2vec import is_number, parse_header, read_binary_rows, read_text_rows
from jaxpt.methods.embeddings import WordEmbeddings
from jaxpt.models import WordVectors
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike

_HEAD_BYTES = 1 << 18
_ROWS_AS_EVIDENCE = 8
_UNTOUCHED_BUCKETS_BYTES = 3 << 30  # fastText's two million, of 300 zeros each
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1f]")
_NOT_SUPPORTED = {
    b"PK\x03\x04": "a zip archive of several files. Unpack it, and give one file of vectors",
    b"\x93NUMPY": "a NumPy array, without words. Use jaxpt.WordVectors(words, array) in Python",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    **dict.fromkeys(
        (b"\x80\x02c", b"\x80\x03c", b"\x80\x04\x95", b"\x80\x05\x95"),
        "a Python pickle, which could run code. If it is gensim's, write it out with "
        "`save_word2vec_format`",
    ),
}


def _is_text_row(line: bytes, dim: int) -> bool:
    fields = re.findall(rb"[^ \t\r]+", line)
    return len(fields) == dim + 1 and all(map(is_number, fields[1:]))


def _is_binary(body: bytes, dim: int) -> bool:
    """Whether the rows after a header hold raw floats. Damaged text should still count as text."""
    # A float's bytes can pass for one short row of numbers, and hardly for several.
    lines = body.strip(b"\r\n").split(b"\n", _ROWS_AS_EVIDENCE)[
        : 1 if dim > 2 else _ROWS_AS_EVIDENCE
    ]
    if all(_is_text_row(line, dim) for line in lines):
        return False
    vector = body.partition(b" ")[2][: 4 * dim]
    if re.fullmatch(rb"[-+.0-9eE \t]*[0-9] ?(\r?\n.*)?", vector, re.DOTALL):
        return bool(_CONTROL.search(body[:4096]))  # a float's bytes can begin like a number
    try:
        codecs.utf_8_decode(vector)
    except UnicodeDecodeError:
        return True
    return bool(_CONTROL.search(body[:4096]))


def read_vectors(
    path: PathLike, *, max_words: int | None = None, lenient: bool = False
) -> WordVectors:
    """The vectors in a word2vec, GloVe or fastText file, compressed or not.

    `max_words` stops after that many rows. `lenient` accepts words that are not UTF-8.
    """
    if max_words is not None and max_words < 1:
        raise UserError(f"--max-words must be at least 1, not {max_words}.")
    with open_binary(path, _UNTOUCHED_BUCKETS_BYTES) as file:
        source = rows.Source(file, path)
        head = source.peek(_HEAD_BYTES)
        if is_fasttext(head):
            return read_fasttext(source, max_words, lenient)
        for signature, what in _NOT_SUPPORTED.items():
            if head.startswith(signature):
                raise UserError(f"{path} is {what}.")
        line, _, body = head.partition(b"\n")
        header = parse_header(line)
        if header and 0 in header:
            raise UserError(f"{path} has no vectors: its header says {header}. Make it again.")
        if header and _is_binary(body, header[1]):
            raw_words, vectors = read_binary_rows(source, *header, max_words)
        else:
            raw_words, vectors = read_text_rows(source, max_words)
    words = rows.decode_words(path, raw_words, lenient)
    rows.require_finite(path, raw_words, vectors)
    kept = rows.first_occurrences(path, words)
    return WordEmbeddings(np.array(words, object)[kept].tolist(), vectors[kept])
