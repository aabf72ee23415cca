"""Subword vocabularies, learnt once for all the runs that ask for the same one."""

import pathlib
from collections.abc import Callable
from typing import Any, TypeVar

from jaxpt.data.cache import cached_folder
from jaxpt.data.corpus import Corpus
from jaxpt.text.bpe import Bpe, ByteBpe, WordBpe
from jaxpt.text.stored import StoredTokenizer
from jaxpt.text.wordpiece import WordPiece
from jaxpt.text.wordpiece_training import train_wordpiece

_VERSION = 1  # raise it when a trainer's result changes
_FILE = "tokenizer.json"

Tokenizer = TypeVar("Tokenizer", bound=StoredTokenizer)


def learnt_bpe(corpus: Corpus, vocab_size: int, kind: type[ByteBpe | WordBpe] = ByteBpe) -> Bpe:
    return _learnt(kind, kind.train, corpus, vocab_size=vocab_size)


def learnt_wordpiece(corpus: Corpus, vocab_size: int, *, lowercase: bool) -> WordPiece:
    return _learnt(WordPiece, train_wordpiece, corpus, vocab_size=vocab_size, lowercase=lowercase)


def _learnt(
    kind: type[Tokenizer], train: Callable[..., Tokenizer], corpus: Corpus, **options: Any
) -> Tokenizer:
    def build(folder: pathlib.Path) -> None:
        (folder / _FILE).write_bytes(train(corpus.texts(), **options).to_bytes())

    recipe = {"version": _VERSION, "kind": kind.__name__, "corpus": corpus.fingerprint(), **options}
    return kind.from_bytes((cached_folder("tokenizer", recipe, build) / _FILE).read_bytes())
