"""Vector files made byte by byte, and fastText's n-grams in plain Python, for tests to compare."""

import struct

import numpy as np

WORDS = ["the", "Émile", ".\u00a0.\u00a0.", '"', "паровоз", "12", "#", "nan", "a\x85b"]
VECTORS = np.random.default_rng(0).normal(size=(len(WORDS), 4)).astype(np.float32)


def _bytes(word):
    return word if isinstance(word, bytes) else word.encode()


def text_file(words=WORDS, vectors=VECTORS, header=True, end=b"\n"):
    lines = [b"%d %d" % np.shape(vectors)] if header else []
    for word, vector in zip(words, vectors, strict=True):
        lines.append(b" ".join([_bytes(word), *(b"%.9g" % value for value in vector)]))
    return end.join(lines) + end


def binary_file(words=WORDS, vectors=VECTORS, end=b"\n"):
    rows = zip(words, np.asarray(vectors, "<f4"), strict=True)
    body = b"".join(_bytes(word) + b" " + vector.tobytes() + end for word, vector in rows)
    return b"%d %d\n" % np.shape(vectors) + body


def fasttext_file(words, inputs, *, version=12, labels=(), lengths=(3, 6), quantised=False):
    """Version 0 is the oldest layout. Rows of `inputs` after the words' are the buckets."""
    rows, dim = np.shape(inputs)
    model = 3 if labels else 2
    content = struct.pack("<2i", 793712314, version) if version else b""
    content += struct.pack(
        "<12id", dim, 7, 3, 1, 9, 1, 2, model, rows - len(words), *lengths, 100, 0.01
    )
    content += struct.pack("<3iq", len(words) + len(labels), len(words), len(labels), 1000)
    content += struct.pack("<q", -1) if version else b""
    for row, entry in enumerate([*words, *labels]):
        content += _bytes(entry) + b"\0" + struct.pack("<qb", 100 - row, row >= len(words))
    for matrix in (inputs, np.ones((len(labels or words), dim))):
        content += bytes([quantised]) if version else b""
        content += struct.pack("<2q", *np.shape(matrix)) + np.asarray(matrix, "<f4").tobytes()
    return content


def fnv(text):
    value = 2166136261
    for byte in _bytes(text):
        value = (value ^ (byte | 0xFFFFFF00 if byte > 127 else byte)) * 16777619 % 2**32
    return value


def ngrams(word, shortest, longest):
    marked = f"<{word}>"
    return [
        marked[start : start + length]
        for start in range(len(marked))
        for length in range(max(shortest, 1), longest + 1)
        if start + length <= len(marked)
        and not (length == 1 and start in (0, len(marked) - 1))
        and word != "</s>"
    ]


def composed(word, own_rows, ngram_rows, lengths=(3, 6)):
    hit = [ngram_rows[fnv(ngram) % len(ngram_rows)] for ngram in ngrams(word, *lengths)]
    return np.mean([*own_rows, *hit], axis=0)
