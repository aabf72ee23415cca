"""BERT's WordPiece, on top of the `tokenizers` library.

Text is cleaned, lower-cased and stripped of accents if the vocabulary is uncased, and split at
white space, punctuation and CJK characters. Each word is then cut into the longest pieces that
match, from the left; all but the first begin with `##`. A word that cannot be cut is `[UNK]`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from tokenizers import (
    Encoding,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from jaxpt.core.errors import UserError
from jaxpt.core.files import PathLike, as_path, read_json
from jaxpt.text.stored import StoredTokenizer

MARKERS = PAD, UNKNOWN, START, SEPARATOR, MASK = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"
CONTINUATION = "##"
LONGEST_WORD = 100  # characters; a longer word is unknown

# The names in transformers' tokenizer_config.json of the normaliser's settings.
_CONFIG_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_TOKENIZER_CLASSES = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer")


class WordPiece(StoredTokenizer):
    """Text to ids. No text gives a marker: a literal `[SEP]` is three pieces like any others."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not (
            isinstance(tokenizer.model, models.WordPiece)
            and isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
            and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        ):
            raise ValueError("it is not BERT's kind of WordPiece")
        ids = tokenizer.get_vocab()
        if missing := [marker for marker in MARKERS if marker not in ids]:
            raise ValueError(f"it lacks {', '.join(missing)}")
        self.marker_ids: list[int] = [ids[marker] for marker in MARKERS]
        self.pad, self.unknown, self.start, self.separator, self.mask = self.marker_ids
        self.vocab_size: int = max(ids.values()) + 1
        self.pieces = [UNKNOWN] * self.vocab_size  # a vocabulary with repeats leaves gaps
        for piece, index in ids.items():
            self.pieces[index] = piece

        tokenizer.add_special_tokens(list(MARKERS))
        tokenizer.encode_special_tokens = True  # which means: as plain text
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.decoder = decoders.WordPiece()
        tokenizer.post_processor = processors.BertProcessing(  # for other readers of the file
            (SEPARATOR, self.separator), (START, self.start)
        )
        super().__init__(tokenizer)

    @classmethod
    def from_pieces(cls, pieces: Sequence[str], *, lowercase: bool) -> "WordPiece":
        return cls(_assemble(pieces, lowercase))

    @classmethod
    def from_folder(cls, path: PathLike) -> "WordPiece":
        """Reads tokenizer.json or vocab.txt, and tokenizer_config.json if there is one."""
        whole, vocab, config = (
            as_path(path) / name
            for name in ("tokenizer.json", "vocab.txt", "tokenizer_config.json")
        )
        if not (whole.exists() or vocab.exists()):
            raise UserError(
                f"{path} holds no WordPiece tokenizer. Give a folder with tokenizer.json or "
                "vocab.txt."
            )
        settings = read_json(config) if config.exists() else {}
        try:
            if whole.exists():
                tokenizer = Tokenizer.from_buffer(whole.read_bytes())
            else:
                tokenizer = _from_vocabulary_file(vocab.read_bytes(), settings)
            if isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
                for key in _CONFIG_KEYS.keys() & settings.keys():
                    setattr(tokenizer.normalizer, _CONFIG_KEYS[key], settings[key])
            return cls(tokenizer)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(
                f"Cannot use the tokenizer in {path}: {error}. Give one of the BERT family."
            ) from None

    def settings(self) -> dict[str, Any]:
        """The normaliser's settings, under their names in tokenizer_config.json."""
        return {key: getattr(self._tokenizer.normalizer, own) for key, own in _CONFIG_KEYS.items()}

    @property
    def lowercase(self) -> bool:
        return self._tokenizer.normalizer.lowercase

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in _run(self._tokenizer.encode_batch_fast, texts)]

    def align(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Per text, a row for each piece: its id, its word, and its start and end in the text."""
        return [_rows(encoding) for encoding in _run(self._tokenizer.encode_batch, texts)]

    def align_words(self, sentences: Sequence[Sequence[str]]) -> list[np.ndarray]:
        """Like `align`, of words joined by spaces. A word with nothing visible is `[UNK]`."""
        encodings = _run(self._tokenizer.encode_batch, map(list, sentences), is_pretokenized=True)
        aligned = []
        for words, rows in zip(sentences, map(_rows, encodings), strict=True):
            sizes = np.fromiter(map(len, words), np.int32, len(words))
            for word in np.flatnonzero(np.bincount(rows[:, 1], minlength=len(words)) == 0):
                place = np.searchsorted(rows[:, 1], word)
                rows = np.insert(rows, place, [self.unknown, int(word), 0, sizes[word]], axis=0)
            rows[:, 2:] += (np.cumsum(sizes + 1) - sizes - 1)[rows[:, 1], None]
            aligned.append(rows)
        return aligned

    def decode(self, ids: Iterable[int]) -> str:
        """The words again. What normalisation removed, such as spacing, stays lost."""
        return self._tokenizer.decode([int(i) for i in ids], skip_special_tokens=False)


def _run(encode: Any, texts: Iterable[Any], **options: Any) -> list[Encoding]:
    try:
        return encode(list(texts), add_special_tokens=False, **options)
    except (TypeError, UnicodeError):
        raise UserError("The text is not valid Unicode. Give strings in UTF-8.") from None


def _rows(encoding: Encoding) -> np.ndarray:
    columns = np.array([encoding.ids, encoding.word_ids], np.int32).T
    return np.hstack([columns, np.array(encoding.offsets, np.int32).reshape(-1, 2)])


def _assemble(pieces: Sequence[str], lowercase: bool) -> Tokenizer:
    ids = {piece: index for index, piece in enumerate(pieces)}
    model = models.WordPiece(ids, unk_token=UNKNOWN, max_input_chars_per_word=LONGEST_WORD)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def _from_vocabulary_file(content: bytes, settings: Mapping[str, Any]) -> Tokenizer:
    kind = settings.get("tokenizer_class") or _TOKENIZER_CLASSES[0]
    if kind.removesuffix("Fast") not in _TOKENIZER_CLASSES:
        raise ValueError(f"it is a {kind}")
    # Not `splitlines`, which also cuts at characters that some vocabularies hold.
    pieces = content.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n").split("\n")
    # The file does not say whether it is cased, but only a cased one has capitals.
    return _assemble(pieces, lowercase=not any(p.isascii() and p.istitle() for p in pieces))
