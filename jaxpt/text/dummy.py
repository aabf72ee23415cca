"""Made-up text and vocabularies of any size, for planning a run without its data."""

import itertools
import string

from tokenizers import models, pre_tokenizers

from jaxpt.text.bpe import END_OF_TEXT, ByteBpe, byte_level_tokenizer
from jaxpt.text.wordpiece import SPECIAL_TOKENS, WordPiece
from jaxpt.utils.files import cache_dir, write_bytes

_SUBJECTS = ("The farmer", "A sailor", "Her brother", "The old judge", "Our neighbour")
_VERBS = ("sold", "painted", "found", "carried", "forgot")
_OBJECTS = ("a boat", "the red door", "some apples", "his map", "two lamps")


def dummy_text() -> str:
    """The path of a short English text: a sentence a line, and blank lines between documents."""
    path = cache_dir() / "stand-in-v1.txt"
    if not path.exists():
        sentences = [" ".join(s) + ".\n" for s in itertools.product(_SUBJECTS, _VERBS, _OBJECTS)]
        write_bytes(path, "\n".join(["".join(sentences)] * 20).encode())
    return str(path)


def dummy_words(count: int) -> list[str]:
    """a, b, ..., z, aa, ab, ..."""
    spellings = (itertools.product(string.ascii_lowercase, repeat=n) for n in itertools.count(1))
    return list(map("".join, itertools.islice(itertools.chain.from_iterable(spellings), count)))


def dummy_bpe(size: int) -> ByteBpe:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merged = [word for word in dummy_words(size) if len(word) > 1][: size - len(alphabet) - 1]
    ids = {token: index for index, token in enumerate([*alphabet, *merged, END_OF_TEXT])}
    return ByteBpe(
        byte_level_tokenizer(models.BPE(ids, [(word[:-1], word[-1]) for word in merged]))
    )


def dummy_wordpiece(size: int) -> WordPiece:
    return WordPiece.from_pieces(
        [*SPECIAL_TOKENS, *dummy_words(size - len(SPECIAL_TOKENS))], lowercase=True
    )
