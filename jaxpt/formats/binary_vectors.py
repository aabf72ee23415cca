"""word2vec's binary format: a line `count dim`, then per word its bytes, a space and dim float32.

The original ends each row with a newline, and some other writers do not.
"""

import numpy as np

from jaxpt.core.errors import UserError
from jaxpt.core.files import PathLike
from jaxpt.core.progress import progress
from jaxpt.core.word_vectors import WordVectors
from jaxpt.formats.rows import Source, cut_short, slices_with_progress, writing


def read_binary_rows(
    source: Source, count: int, dim: int, max_words: int | None
) -> tuple[list[bytes], np.ndarray]:
    source.take_until(b"\n")
    words, values = [], bytearray()
    wanted = min(count, max_words or count)
    if source.left() < wanted * (1 + 4 * dim):
        raise cut_short(source.path, f"of the {count:,} rows of {dim:,} that its header promises")
    with progress("Reading vectors", wanted) as bar:
        for row in range(1, wanted + 1):
            word = source.take_until(b" ")
            vector = b"" if word is None else source.take(4 * dim)
            if word is None or len(vector) < 4 * dim:
                raise cut_short(source.path, f"at row {row}: its header promises {count:,} rows")
            words.append(word.lstrip(b"\r\n"))
            values += vector
            if row % 10_000 == 0:
                bar.advance(10_000)
    if wanted == count and source.peek(16).strip():
        raise UserError(
            f"{source.path} goes on after row {count}, the last that its header promises. "
            f"Check that the header is right, and that each row holds {dim} float32 values."
        )
    return words, np.frombuffer(values, "<f4").reshape(-1, dim)


def write_word2vec_binary(model: WordVectors, path: PathLike) -> None:
    with writing(model, path) as file:
        file.write(b"%d %d\n" % model.vectors.shape)
        for part in slices_with_progress(model.vectors):
            rows = zip(model.words[part], model.vectors[part].astype("<f4"), strict=True)
            file.write(b"".join(b"%b %b\n" % (word.encode(), row.tobytes()) for word, row in rows))
