"""Trains a subword tokenizer, or encodes and decodes with one.

    jaxpt tokenizer train corpus.txt --out pieces --vocab-size 8000
    jaxpt tokenizer encode pieces "An unaffable café" --pieces
    jaxpt tokenizer encode openai-community/gpt2 < text.txt > ids.txt
    jaxpt tokenizer decode openai-community/gpt2 < ids.txt

To train a model with the result, give it tokenizer.source=pieces.
"""

import argparse
import itertools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxpt.utils.console import notice, printable
from jaxpt.utils.errors import UserError

if TYPE_CHECKING:
    from jaxpt.text.bpe import Bpe
    from jaxpt.text.wordpiece import WordPiece

_LINES_PER_CALL = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    train = actions.add_parser("train", help="learn a vocabulary from a corpus")
    train.set_defaults(action=_train)
    train.add_argument("corpus", metavar="CORPUS", nargs="+", help="as data.train")
    train.add_argument("--out", metavar="DIR", required=True, help="the folder to write")
    train.add_argument(
        "--kind",
        choices=("wordpiece", "bpe"),
        default="wordpiece",
        help="BERT's WordPiece (the default), or GPT-2's byte-level BPE",
    )
    train.add_argument("--vocab-size", metavar="N", type=int, default=30_000, help="default: 30000")
    train.add_argument("--cased", action="store_true", help="keep case and accents, as BPE does")
    train.add_argument("--text-field", default="text", help="as data.text_field")

    encode = actions.add_parser("encode", help="print the ids of text, without markers")
    decode = actions.add_parser("decode", help="print the text of ids")
    for command, action, what in ((encode, _encode, "TEXT"), (decode, _decode, "ID")):
        command.set_defaults(action=action)
        command.add_argument("model", metavar="MODEL", help="a model, or a tokenizer's folder")
        command.add_argument(
            "items", metavar=what, nargs="*", help="without any, each line of standard input"
        )
    encode.add_argument("--pieces", action="store_true", help="print pieces instead of ids")


def run(args: argparse.Namespace) -> None:
    args.action(args)


def _train(args: argparse.Namespace) -> None:
    from jaxpt.data.corpus import Corpus
    from jaxpt.text.bpe import ByteBpe
    from jaxpt.text.folders import FILES, tokenizer_files
    from jaxpt.text.wordpiece import train_wordpiece
    from jaxpt.utils.files import require_replaceable, write_folder

    require_replaceable(args.out, FILES)
    texts = Corpus(args.corpus, args.text_field).texts()
    tokenizer = (
        ByteBpe.train(texts, args.vocab_size)
        if args.kind == "bpe"
        else train_wordpiece(texts, args.vocab_size, lowercase=not args.cased)
    )
    write_folder(args.out, tokenizer_files(tokenizer))
    reason = ", all that the text gives" if tokenizer.vocab_size < args.vocab_size else ""
    notice(f"Wrote {args.out}: {tokenizer.vocab_size:,} pieces{reason}.")


def _encode(args: argparse.Namespace) -> None:
    import json

    tokenizer, lines = _open(args.model), _lines(args.items)
    names = None
    if args.pieces:
        stored = json.loads(tokenizer.to_bytes())
        names = {index: piece for piece, index in stored["model"]["vocab"].items()}
        names |= {token["id"]: token["content"] for token in stored["added_tokens"]}
    while group := list(itertools.islice(lines, 1 if sys.stdout.isatty() else _LINES_PER_CALL)):
        for ids in tokenizer.encode_batch(group):
            print(printable(" ".join(names[i] if names else str(i) for i in ids)))


def _decode(args: argparse.Namespace) -> None:
    tokenizer = _open(args.model)
    for number, line in enumerate(_lines(args.items), 1):
        items = line.split()
        for item in items:
            if not (item.isdecimal() and len(item) < 10 and int(item) < tokenizer.vocab_size):
                place = "" if args.items else f"Standard input, line {number}: "
                raise UserError(
                    f"{place}{item[:40]!r} is not an id. Give whole numbers from 0 to "
                    f"{tokenizer.vocab_size - 1}, with spaces between."
                )
        text = tokenizer.decode(map(int, items))
        print(printable(text) if sys.stdout.isatty() else text)


def _open(model: str) -> "WordPiece | Bpe":
    from jaxpt.loading import tokenizer_folder
    from jaxpt.text.folders import read_tokenizer

    return read_tokenizer(tokenizer_folder(model))


def _lines(items: list[str]) -> Iterator[str]:
    """The arguments as one line, or else the lines of standard input."""
    if items:
        yield " ".join(items)
        return
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode().removesuffix("\n")
        except UnicodeDecodeError:
            raise UserError(
                f"Standard input, line {number}, is not UTF-8. Convert it with iconv."
            ) from None
