"""A word as ELMo reads it, by its bytes, and as ELMo predicts it, by its rank."""

from collections.abc import Sequence

import numpy as np

from jaxpt.text.vocabulary import Vocabulary

FORWARD, BACKWARD = DIRECTIONS = range(2)

# Padding is character 0, the bytes follow it, and then come the marks.
_SENTENCE_START, _SENTENCE_END, _WORD_START, _WORD_END, CHARACTERS = range(257, 262)

# The softmax's first rows: the end of a sentence in either direction, and any other word.
UNKNOWN, RESERVED = 2, 3


def spell(words: Sequence[str], size: int) -> np.ndarray:
    """(words, size): as many of each word's UTF-8 bytes as fit between two marks."""
    encoded = [word.encode(errors="ignore")[: size - 2] for word in words]
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    spellings = np.zeros((len(words), size), np.int16)
    content = np.frombuffer(b"".join(encoded), np.uint8).astype(np.int16) + 1
    spellings[:, 1:][np.arange(size - 1) < lengths[:, None]] = content
    spellings[:, 0], spellings[np.arange(len(words)), lengths + 1] = _WORD_START, _WORD_END
    return spellings


def boundaries(size: int) -> np.ndarray:
    """(2, size): the words before and after a sentence. Each direction starts with one."""
    spellings = np.zeros((2, size), np.int16)
    spellings[:, :3] = [[_WORD_START, m, _WORD_END] for m in (_SENTENCE_START, _SENTENCE_END)]
    return spellings


def target_ids(words: Sequence[str], vocabulary: Vocabulary) -> np.ndarray:
    ranks = (vocabulary.index.get(word, UNKNOWN - RESERVED) for word in words)
    return np.fromiter(ranks, np.int32, len(words)) + RESERVED
