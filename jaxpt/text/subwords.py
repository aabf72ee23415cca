"""What BPE and WordPiece share: the `tokenizers` library, and the files that transformers reads."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

from tokenizers import Tokenizer

from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike, as_path, damaged, read_json

FILES = TOKENIZER_FILE, CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"


class SubwordTokenizer:
    """Wraps a tokenizer of the `tokenizers` library. It is stored as its own tokenizer.json."""

    transformers_class: ClassVar[str]

    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._tokenizer = tokenizer
        self.vocab_size: int = max(tokenizer.get_vocab().values()) + 1

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's token ids, without special tokens."""
        return [one.ids for one in self._call(self._tokenizer.encode_batch_fast, list(texts))]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of token ids. What normalisation removed, such as spacing, stays lost."""
        return self._tokenizer.decode([int(i) for i in ids], skip_special_tokens=False)

    def settings(self) -> dict[str, Any]:
        """What tokenizer_config.json must say, beside the class."""
        return {}

    def to_bytes(self) -> bytes:
        return self._tokenizer.to_str().encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        try:
            return cls._wrap(Tokenizer.from_buffer(content))
        except Exception as error:  # the library raises nothing narrower
            raise damaged("tokenizer", error) from None

    @classmethod
    def _wrap(cls, tokenizer: Tokenizer) -> Self:
        return cls(tokenizer)

    @staticmethod
    def _call(encode: Callable[..., Any], text: Any, **options: Any) -> Any:
        try:
            return encode(text, add_special_tokens=False, **options)
        except (TypeError, UnicodeError):
            raise UserError("The text is not valid Unicode. Give strings in UTF-8.") from None


def tokenizer_files(tokenizer: SubwordTokenizer, **settings: Any) -> dict[str, bytes]:
    """The files of a tokenizer's folder, by name."""
    settings |= {"tokenizer_class": tokenizer.transformers_class, **tokenizer.settings()}
    config = json.dumps(settings, indent=2).encode()
    return {TOKENIZER_FILE: tokenizer.to_bytes(), CONFIG_FILE: config}


def stated_length(path: PathLike, context: int) -> int | None:
    """The tokenizer's `model_max_length`, if it is below the context. No limit is written 10³⁰."""
    file = as_path(path) / CONFIG_FILE
    length = read_json(file).get("model_max_length") if file.exists() else None
    return length if isinstance(length, int) and 0 < length < context else None
