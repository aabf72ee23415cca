"""GPT's BPE within words and GPT-2's over bytes, on top of the `tokenizers` library."""

import collections
import itertools
import json
import random
from collections.abc import Iterable, Sequence
from typing import Any, Self

from tokenizers import Encoding, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from jaxpt.text.subwords import SubwordTokenizer
from jaxpt.text.words import chunks, dummy_words
from jaxpt.utils.console import progress
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike, as_path, read_json

END_OF_TEXT = "<|endoftext|>"
_WORD_END, _UNKNOWN, _LINE_BREAK = "</w>", "<unk>", "\n</w>"
_SMALLEST_VOCABULARY = 257  # the bytes, and the end of text
_PASSAGE_CHARACTERS = 1 << 13
_TRAINING_CHARACTERS = 1 << 27


class Bpe(SubwordTokenizer):
    """A BPE tokenizer. `from_bytes` and `from_folder` give a `ByteBpe` or a `WordBpe`."""

    def __init__(self, tokenizer: Tokenizer, end_of_text: str) -> None:
        super().__init__(tokenizer)
        self.end_of_text: int = tokenizer.get_vocab()[end_of_text]

    @classmethod
    def _wrap(cls, tokenizer: Tokenizer) -> Self:
        kind: Any = cls
        if cls is Bpe:
            kind = WordBpe if getattr(tokenizer.model, "end_of_word_suffix", "") else ByteBpe
        return kind(tokenizer)

    @classmethod
    def from_folder(cls, path: PathLike) -> Self:
        """Reads tokenizer.json, or vocab.json and merges.txt."""
        whole, vocab, merges = (
            as_path(path) / name for name in ("tokenizer.json", "vocab.json", "merges.txt")
        )
        if not (whole.exists() or (vocab.exists() and merges.exists())):
            raise UserError(
                f"{path} holds no tokenizer. Give a folder with tokenizer.json, or with "
                "vocab.json and merges.txt."
            )
        try:
            if whole.exists():
                return cls._wrap(Tokenizer.from_buffer(whole.read_bytes()))
            lines = merges.read_bytes().decode().splitlines()
            pairs = [tuple(line.split()) for line in lines if line and line[:9] != "#version:"]
            ids = read_json(vocab)
            if END_OF_TEXT not in ids and any(piece.endswith(_WORD_END) for piece in ids):
                return cls._wrap(_word_level(ids, pairs))
            return cls._wrap(_byte_level(models.BPE(ids, pairs)))
        except Exception as error:  # the library raises nothing narrower
            raise UserError(
                f"Cannot use the tokenizer in {path}: {error}. Give one of the GPT family."
            ) from None

    def encode(self, text: str) -> list[int]:
        # The library needs a hundred times a text's size, so a long one goes in passages.
        passages = chunks([text], _PASSAGE_CHARACTERS)
        ids: list[int] = []
        while batch := list(itertools.islice(passages, 64)):
            ids.extend(itertools.chain.from_iterable(self.encode_batch(batch)))
        return ids

    def aligned(self, text: str | Sequence[str]) -> Encoding:
        """Token ids with their offsets and word indices. A list is taken as split words."""
        return self._call(self._tokenizer.encode, text, is_pretokenized=not isinstance(text, str))

    def decode_after(self, text: str, ids: Sequence[int]) -> str:
        """Decodes ids that continue a text, with the space that they need before them."""
        return self.decode(ids)


class ByteBpe(Bpe):
    """GPT-2's byte-level BPE, which is lossless. No text gives the special token `end_of_text`."""

    transformers_class = "GPT2Tokenizer"

    def __init__(self, tokenizer: Tokenizer) -> None:
        pre_tokenizer = tokenizer.pre_tokenizer
        if not (
            isinstance(tokenizer.model, models.BPE)
            and isinstance(pre_tokenizer, pre_tokenizers.ByteLevel)
            and pre_tokenizer.use_regex
            and not pre_tokenizer.add_prefix_space
            and tokenizer.token_to_id(END_OF_TEXT) is not None
        ):
            raise ValueError(f"it is not GPT-2's kind of byte-level BPE, with {END_OF_TEXT}")
        tokenizer.add_special_tokens([END_OF_TEXT])
        tokenizer.encode_special_tokens = True  # which means: as plain text
        super().__init__(tokenizer, END_OF_TEXT)

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> "ByteBpe":
        """Learns merges from the texts, or from an even sample of them if they are very long.

        The vocabulary comes out smaller than asked when the texts run out of pairs to merge.
        """
        if vocab_size < _SMALLEST_VOCABULARY:
            raise UserError(
                f"A byte-level vocabulary needs at least {_SMALLEST_VOCABULARY} entries, one for "
                f"each byte and the end of text, not {vocab_size}."
            )
        tokenizer = _byte_level(models.BPE())
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size - 1,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        with progress("Learning the vocabulary"):
            tokenizer.train_from_iterator(_sample(texts), trainer)
        # Last, as in GPT-2, and in the model's own table, so that vocab.json can hold it.
        return cls(_byte_level(models.BPE(*_vocab_and_merges(tokenizer, END_OF_TEXT))))


class WordBpe(Bpe):
    """GPT's BPE within lower-cased words, whose last pieces end in `</w>`. Spacing is lost.

    No text gives the line break of GPT's vocabulary, so that piece serves as the end of text.
    """

    transformers_class = "OpenAIGPTTokenizer"

    def __init__(self, tokenizer: Tokenizer) -> None:
        model = tokenizer.model
        if not (isinstance(model, models.BPE) and model.end_of_word_suffix == _WORD_END):
            raise ValueError(f"it is not GPT's kind of BPE, whose words end in {_WORD_END}")
        has_line_break = tokenizer.token_to_id(_LINE_BREAK) is not None
        super().__init__(tokenizer, _LINE_BREAK if has_line_break else _UNKNOWN)

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> "WordBpe":
        """As `ByteBpe.train`. Characters fill at most half of it, and the rarest are unknown."""
        tokenizer, passages = _word_level({_UNKNOWN: 0}, []), _sample(texts)
        counts: collections.Counter[str] = collections.Counter()
        for character, count in collections.Counter(itertools.chain(*passages)).items():
            for normal in "".join(tokenizer.normalizer.normalize_str(character).split()):
                counts[normal] += count
        alphabet = sorted(character for character, _ in counts.most_common(vocab_size // 4))
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size - 1,
            # Left to itself, the trainer numbers final characters in a different order each time.
            special_tokens=[_UNKNOWN, *(character + _WORD_END for character in alphabet)],
            initial_alphabet=alphabet,
            limit_alphabet=len(alphabet),
            end_of_word_suffix=_WORD_END,
            show_progress=False,
        )
        with progress("Learning the vocabulary"):
            tokenizer.train_from_iterator(passages, trainer)
        return cls(_word_level(*_vocab_and_merges(tokenizer, _LINE_BREAK)))

    def decode_after(self, text: str, ids: Sequence[int]) -> str:
        return (" " if ids and text[-1:].strip() else "") + self.decode(ids)


def dummy_bpe(size: int) -> ByteBpe:
    """A made-up vocabulary of this size, for planning a run without its data."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merged = [word for word in dummy_words(size) if len(word) > 1][: size - len(alphabet) - 1]
    ids = {token: index for index, token in enumerate([*alphabet, *merged, END_OF_TEXT])}
    return ByteBpe(_byte_level(models.BPE(ids, [(word[:-1], word[-1]) for word in merged])))


def _vocab_and_merges(tokenizer: Tokenizer, last: str) -> tuple[dict[str, int], list[Any]]:
    """A trained tokenizer's vocabulary, with the token `last` appended, and its merges."""
    model = json.loads(tokenizer.to_str())["model"]
    return {**model["vocab"], last: len(model["vocab"])}, [tuple(p) for p in model["merges"]]


def _word_level(vocab: dict[str, int], merges: list[Any]) -> Tokenizer:
    model = models.BPE(vocab, merges, unk_token=_UNKNOWN, end_of_word_suffix=_WORD_END)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.BPEDecoder(_WORD_END)
    tokenizer.add_special_tokens([_UNKNOWN])
    return tokenizer


def _byte_level(model: models.BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sample(texts: Iterable[str]) -> list[str]:
    """A reservoir sample of passages, since the trainer keeps every distinct word in memory."""
    generator = random.Random(0)
    kept: list[str] = []
    characters = 0
    passages = (passage for text in texts for passage in chunks([text], _PASSAGE_CHARACTERS))
    for seen, passage in enumerate(passages, 1):
        if characters < _TRAINING_CHARACTERS:
            kept.append(passage)
            characters += len(passage) + 64  # a short string costs more than its characters
        elif (place := generator.randrange(seen)) < len(kept):
            kept[place] = passage
    return kept
