"""The words of a text, for the featurizers that read whole words."""

from collections.abc import Sequence

import numpy as np

from jaxpt.encoder import Text, joined_spans
from jaxpt.text.words import WordSplitter

_CASED = WordSplitter("split", lowercase=False)


def words_and_spans(
    text: Text, splitter: WordSplitter = _CASED
) -> tuple[Sequence[str], np.ndarray]:
    """The spans are (words, 2), as in `Units`. Words that are already split stay as they are."""
    if isinstance(text, str):
        words, spans = splitter.split(text), splitter.spans(text)
    else:
        words, spans = list(text), joined_spans(text)
    return words, np.array(spans, np.int32).reshape(-1, 2)
