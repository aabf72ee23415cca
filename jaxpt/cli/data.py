"""The commands about text and data sets: `data` and `tokenizer`."""

import argparse
import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxpt.cli.common import add_overwrite_argument, output_of, print_table
from jaxpt.cli.prepare import add_actions
from jaxpt.cli.prepare import positive as _positive
from jaxpt.utils.console import notice, printable
from jaxpt.utils.errors import UserError, did_you_mean

if TYPE_CHECKING:
    import numpy as np

    from jaxpt.data.corpus import Corpus
    from jaxpt.text.subwords import SubwordTokenizer
    from jaxpt.text.words import WordSplitter

_GLOVE_PAPER_WORDS = ["ice", "steam", "solid", "gas", "water", "fashion"]
_IDS_PER_WRITE = 1 << 16


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    actions.add_parser("list", help="list the named data sets").set_defaults(action=_list)
    show = actions.add_parser("show", help="describe a named data set, or measure a corpus")
    table = actions.add_parser("cooccurrence", help="compare the contexts of two words")
    phrases = actions.add_parser("phrases", help="list the phrases that training would join")

    for command, action in ((show, _show), (table, _cooccurrence), (phrases, _phrases)):
        command.set_defaults(action=action)
        command.add_argument("corpus", metavar="CORPUS")
        command.add_argument("--text-field", default="text", help="as data.text_field")
        command.add_argument(
            "--words", choices=("split", "whitespace"), default="split", help="as data.words"
        )
        command.add_argument("--cased", action="store_true", help="as data.lowercase=False")
        command.add_argument("--min-count", type=_positive, default=5, help="as data.min_count")

    show.add_argument(
        "--count", action="store_true", help="fetch a corpus of the hub, and count its words"
    )
    table.add_argument(
        "compared",
        nargs="*",
        default=_GLOVE_PAPER_WORDS,
        metavar="WORD",
        help="two words, then contexts; without contexts, the most telling ones are chosen",
    )
    table.add_argument("--window", type=_positive, default=10, help="as model.window")
    phrases.add_argument(
        "--thresholds", nargs="+", type=float, default=[100], metavar="T", help="as data.phrases"
    )
    phrases.add_argument("--limit", type=_positive, metavar="N", help="list N phrases a pass")

    add_actions(actions)


def run_data(args: argparse.Namespace) -> None:
    """Looks at data sets and corpora, and cleans or prepares a corpus.

    A CORPUS is a file, a folder, a glob, hf://datasets/OWNER/NAME/GLOB, tfds:NAME[:SPLIT] or a
    name from `jaxpt data list`.

      jaxpt data show fineweb-edu
      jaxpt data cooccurrence text8 ice steam solid gas water fashion
      jaxpt data phrases text8 --thresholds 200 100
      jaxpt data clean pages/ --out clean.jsonl.gz --min-words 128 --score-field karma
      jaxpt data prepare gpt2:124m data.train=fineweb-edu --out store --workers 8
    """
    args.action(args)


def _list(args: argparse.Namespace) -> None:
    from jaxpt.data.catalogue import CATALOGUE, expanded, find
    from jaxpt.evaluation.sizes import count_examples

    rows = []
    for name, data_set in CATALOGUE.items():
        here = []
        for split, file in data_set.splits.items():
            if path := find(data_set, file):
                is_part = file.examples and count_examples(data_set, path) < file.examples
                here.append(f"{split}(part)" if is_part else split)
        here += ["all"] * (expanded(name) != name)
        rows.append((name, ",".join(data_set.splits), ",".join(here) or None, data_set.summary))
    print_table(rows, ("name", "splits", "on disk", "contents"))


def _show(args: argparse.Namespace) -> None:
    from jaxpt.data import catalogue, hub

    source = args.corpus
    if args.count:
        _measure(args)
    elif source in catalogue.CATALOGUE:
        print_table([*_description(source), *_costs(source, args.text_field)])
    elif hub.is_uri(source) or catalogue.large_on_the_hub(source):
        print_table(_costs(source, args.text_field))
    else:
        _measure(args)


def _description(name: str) -> list[tuple[str, str]]:
    from jaxpt.data.catalogue import CATALOGUE, data_dir, expanded, find, preparation
    from jaxpt.evaluation.sizes import count_examples

    data_set = CATALOGUE[name]
    rows = [
        ("contents", data_set.summary),
        ("credit", data_set.credit),
        ("licence", data_set.licence),
    ]
    rows += [("preparation", preparation(name))] * bool(data_set.preparation)
    for download in dict.fromkeys(file.download for file in data_set.splits.values()):
        rows += [("source", download.url), ("sha256", download.sha256)] if download else []
    for split, file in data_set.splits.items():
        expected = (
            f"the package {data_set.package[0]}" if data_set.package else data_dir() / file.path
        )
        path, size = find(data_set, file) or (expanded(name) != name and expanded(name)), ""
        if file.examples and not path:
            size = f" ({file.examples:,} examples were published)"
        elif file.examples and path:
            count = count_examples(data_set, path)
            published = "as" if count == file.examples else f"of {file.examples:,} that were"
            size = f" ({count:,} examples, {published} published)"
        absent = f"missing: {expected}" + f", or else {file.hub}" * bool(file.hub)
        rows.append((split, f"{path or absent}{size}"))
    return rows


def _costs(source: str, text_field: str) -> list[tuple[str, str]]:
    """What it takes to get a corpus and to tokenise it. Of the hub's files, little is read."""
    from jaxpt.data import catalogue, estimates, hub
    from jaxpt.data.corpus import parts_of
    from jaxpt.utils.cache_entries import in_units

    size = estimates.published(source)
    rows = [("download", f"about {in_units(size.download)}")] if size else []
    if uri := source if hub.is_uri(source) else catalogue.large_on_the_hub(source):
        try:
            files = hub.files(uri)
            size = estimates.measured(parts_of(source), text_field)
        except UserError as error:
            if not size:
                raise
            notice(f"{error} These are the catalogue's rough sizes.")
        else:
            left = hub.missing_bytes(files)
            rest = f", of which {in_units(left)} are still to come" * (left < size.download)
            rows = [
                ("hub", f"{files[0].repository} at commit {files[0].commit}"),
                ("download", f"{in_units(size.download)} in {len(files):,} file(s){rest}"),
            ]
    if not size:
        return []
    one, many = (_duration(size.seconds(workers)) for workers in (1, 64))
    subwords = f"{in_units(size.store('subwords'))} for {size.tokens / 1e6:,.0f} million subwords"
    return [
        *rows,
        ("text", f"about {in_units(size.text)}"),
        ("store", f"about {subwords}, or {in_units(size.store('words'))} for words"),
        ("to prepare", f"about {one} on one core, or {many} on 64, besides the download"),
    ]


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"


def _corpus_and_splitter(args: argparse.Namespace) -> tuple["Corpus", "WordSplitter"]:
    from jaxpt.data.corpus import Corpus
    from jaxpt.text.words import WordSplitter

    corpus = Corpus(args.corpus, args.text_field)
    return corpus, WordSplitter(args.words, not args.cased).for_language_of(corpus.texts())


def _measure(args: argparse.Namespace) -> None:
    from jaxpt.data.word_store import word_store

    corpus, splitter = _corpus_and_splitter(args)
    store = word_store(corpus, splitter)
    print_table(
        {
            "files": len(corpus.parts),
            "documents": len(store.document_ends),
            "lines": len(store.line_ends),
            "words": len(store),
            "distinct words": len(store.words),
            f"with {args.min_count} or more uses": int((store.counts >= args.min_count).sum()),
            "commonest": " ".join(store.vocabulary(1, 12).words),
            "first": " ".join(store.words[i][:40] for i in store.read(0, 12)),
            "store": store.folder,
        }.items()
    )


def _cooccurrence(args: argparse.Namespace) -> None:
    import numpy as np

    from jaxpt.data.cooccurrence import cooccurrences
    from jaxpt.data.word_store import word_store

    if len(args.compared) < 2:
        raise UserError("Give two words to compare, such as: ice steam.")
    corpus, splitter = _corpus_and_splitter(args)
    store = word_store(corpus, splitter)
    vocabulary = store.vocabulary(args.min_count)
    words = [splitter.cased(word) for word in args.compared]
    for word in words:
        if word not in vocabulary.index:
            raise UserError(
                f"{word!r} occurs fewer than {args.min_count} time(s) in {args.corpus}."
                f"{did_you_mean(word, vocabulary.words)} Give other words, or lower --min-count."
            )
    ids = [vocabulary.index[word] for word in words]
    counts = cooccurrences(store, vocabulary, args.window).rows(ids[:2], len(vocabulary))
    contexts = ids[2:] or _telling_contexts(counts, ids)
    with np.errstate(divide="ignore", invalid="ignore"):
        first, second = counts[:, contexts] / counts.sum(axis=1, keepdims=True)
        values = (first, second, first / second)
    labels = (f"P(k|{words[0]})", f"P(k|{words[1]})", "ratio")
    print_table(
        (
            [label, *(None if np.isnan(value) else f"{value:.3g}" for value in row)]
            for label, row in zip(labels, values, strict=True)
        ),
        ["k", *(vocabulary.words[i] for i in contexts)],
    )


def _telling_contexts(counts: "np.ndarray", compared: list[int]) -> list[int]:
    """Three contexts that favour each of the two words, and the commonest one."""
    import numpy as np

    # Additive smoothing, or the contexts that were seen once would have the extreme ratios.
    smoothing = 5 * counts.sum(axis=1, keepdims=True) / max(counts.sum(), 1) + 1e-9
    order = np.argsort((counts + smoothing)[1] / (counts + smoothing)[0], kind="stable")
    seen = [i for i in order.tolist() if counts[:, i].any() and i not in compared]
    return list(dict.fromkeys([*seen[:3], *seen[-3:], int(counts.sum(axis=0).argmax())]))


def _phrases(args: argparse.Namespace) -> None:
    from jaxpt.data.word_store import phrase_passes
    from jaxpt.methods.configs import check_thresholds
    from jaxpt.text.words import joined

    check_thresholds(args.thresholds)
    corpus, splitter = _corpus_and_splitter(args)
    passes = phrase_passes(corpus, splitter, args.thresholds, args.min_count)
    print_table(
        (
            (joined(phrase.first, phrase.second), number, phrase.together, f"{phrase.score:.1f}")
            for number, (found, _) in enumerate(passes, 1)
            for phrase in found[: args.limit]
        ),
        ("phrase", "pass", "count", "score"),
    )


def add_tokenizer_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    train = actions.add_parser("train", help="learn a vocabulary from a corpus")
    train.set_defaults(action=_train_tokenizer)
    train.add_argument("corpus", metavar="CORPUS", nargs="+", help="as data.train")
    train.add_argument("--out", metavar="DIR", required=True, help="the folder to write")
    add_overwrite_argument(train)
    train.add_argument(
        "--kind",
        choices=("wordpiece", "bpe"),
        default="wordpiece",
        help="BERT's WordPiece (the default), or GPT-2's byte-level BPE",
    )
    train.add_argument("--vocab-size", metavar="N", type=int, default=30_000, help="default: 30000")
    train.add_argument("--cased", action="store_true", help="keep case and accents, as BPE does")
    train.add_argument("--text-field", default="text", help="as data.text_field")

    encode = actions.add_parser(
        "encode", help="print the token ids of text, without special tokens"
    )
    decode = actions.add_parser("decode", help="print the text of ids")
    for command, action, what in ((encode, _encode, "TEXT"), (decode, _decode, "ID")):
        command.set_defaults(action=action)
        command.add_argument("model", metavar="MODEL", help="a model, or a tokenizer's folder")
        command.add_argument(
            "items", metavar=what, nargs="*", help="without any, each line of standard input"
        )
    encode.add_argument("--pieces", action="store_true", help="print pieces instead of ids")


def run_tokenizer(args: argparse.Namespace) -> None:
    """Trains a subword tokenizer, or encodes and decodes with one.

        jaxpt tokenizer train corpus.txt --out pieces --vocab-size 8000
        jaxpt tokenizer encode pieces "An unaffable café" --pieces
        jaxpt tokenizer encode openai-community/gpt2 < text.txt > ids.txt
        jaxpt tokenizer decode openai-community/gpt2 < ids.txt

    To train a model with the result, give it tokenizer.source=pieces.
    """
    args.action(args)


def _train_tokenizer(args: argparse.Namespace) -> None:
    from jaxpt.data.corpus import Corpus
    from jaxpt.text.bpe import ByteBpe
    from jaxpt.text.subwords import tokenizer_files
    from jaxpt.text.wordpiece import train_wordpiece
    from jaxpt.utils.files import write_folder

    output = output_of(args, args.out, args.corpus, is_folder=True)
    texts = Corpus(args.corpus, args.text_field).texts()
    tokenizer = (
        ByteBpe.train(texts, args.vocab_size)
        if args.kind == "bpe"
        else train_wordpiece(texts, args.vocab_size, lowercase=not args.cased)
    )
    with output.writing():
        write_folder(args.out, tokenizer_files(tokenizer))
    reason = ", all that the text gives" if tokenizer.vocab_size < args.vocab_size else ""
    notice(f"Wrote {args.out}: {tokenizer.vocab_size:,} pieces{reason}.")


def _encode(args: argparse.Namespace) -> None:
    from jaxpt.text.batches import BATCH_BYTES, by_bytes

    tokenizer, lines = _open_tokenizer(args.model), _lines(args.items)
    names = None
    if args.pieces:
        stored = json.loads(tokenizer.to_bytes())
        vocab = stored["model"]["vocab"]
        if isinstance(vocab, list):  # a unigram model's pieces, each with its score
            vocab = {piece: index for index, (piece, _) in enumerate(vocab)}
        names = {index: piece for piece, index in vocab.items()}
        names |= {token["id"]: token["content"] for token in stored["added_tokens"]}
    for group in by_bytes(lines, limit=1 if sys.stdout.isatty() else BATCH_BYTES):
        (ids, lengths), start = tokenizer.encode_flat(group), 0
        for stop in lengths.cumsum().tolist():
            for at in range(start, stop, _IDS_PER_WRITE):
                part = ids[at : min(at + _IDS_PER_WRITE, stop)].tolist()
                text = " ".join(names[i] if names else str(i) for i in part)
                sys.stdout.write(" " * (at > start) + printable(text))
            print()
            start = stop


def _decode(args: argparse.Namespace) -> None:
    tokenizer = _open_tokenizer(args.model)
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


def _open_tokenizer(model: str) -> "SubwordTokenizer":
    from jaxpt.loading import tokenizer_folder
    from jaxpt.text.bpe import Bpe
    from jaxpt.text.framed import FramedTokenizer
    from jaxpt.text.hf_settings import TOKENIZER_FILE
    from jaxpt.utils.files import as_path, read_json

    folder = as_path(tokenizer_folder(model))
    config = read_json(file) if (file := folder / "config.json").exists() else {}
    is_roberta = config.get("model_type") == "roberta"
    if (folder / TOKENIZER_FILE).exists():
        # Older files do not name their kind, but only BPE has merges.
        stored = read_json(folder / TOKENIZER_FILE)
        is_bpe = isinstance(stored.get("model"), dict) and "merges" in stored["model"]
        is_roberta |= "RobertaProcessing" in str(stored.get("post_processor"))
    elif not (is_bpe := (folder / "merges.txt").exists()) and not (folder / "vocab.txt").exists():
        raise UserError(
            f"{folder} holds no subword tokenizer. Give a BERT or a GPT, or a folder made by "
            "`jaxpt tokenizer train`."
        )
    return (Bpe if is_bpe and not is_roberta else FramedTokenizer).from_folder(folder)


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
