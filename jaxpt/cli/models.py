"""The commands that open a model.

They are `eval`, `generate`, `predict`, `embed`, `neighbors`, `attention` and `export`. Each checks
its arguments first, because importing JAX and loading the model take seconds.
"""

import argparse
import glob
import itertools
import json
import typing
from collections.abc import Iterable, Sequence
from typing import Any

from jaxpt.cli.common import (
    add_model_arguments,
    add_overwrite_argument,
    load_model,
    output_of,
    print_table,
)
from jaxpt.formats.export import FOLDER_FORMATS, FORMATS, export
from jaxpt.utils.console import csv_line, notice, printable, readable_json, spreadsheet_cell
from jaxpt.utils.errors import UserError, require_choice
from jaxpt.utils.signals import stop_requests

Records = Iterable[dict[str, Any]]

_GLUE_SCORES = 0.0, 5.0


def add_eval_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("task", metavar="TASK")
    parser.add_argument("--data", metavar="PATH", help="a file, or a data set's name")
    parser.add_argument("--limit", metavar="N", type=int, help="score N examples only")
    parser.add_argument(
        "--shots", metavar="K", help="demonstrations in a language model's prompts: 5, or 0,1,8"
    )
    parser.add_argument("--seed", metavar="S", type=int, help="for tasks that draw at random")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(extra=[])


def run_eval(args: argparse.Namespace) -> None:
    """Scores a model on a task, and says how.

        jaxpt eval runs/vectors analogy
        jaxpt eval openai-community/gpt2 perplexity --data book.txt --stride 512
        jaxpt eval openai-community/gpt2 arc-easy --shots 0,1,8 --plot arc.png

    TASK is a name, or a Python file that defines a `jaxpt.PromptTask`. A task's own options are
    flags too. `jaxpt list` shows the tasks and their options.
    """
    from jaxpt.evaluation.registry import evaluate
    from jaxpt.presets import parse_value

    options = {"data": args.data, "limit": args.limit, "seed": args.seed}
    options |= _task_options(args.task, args.extra)
    if args.shots is not None:
        options["shots"] = parse_value("--shots", args.shots, tuple)
    for source in filter(None, (args.data, options.get("demonstrations"))):
        _require_source(source)
    args.overwrite = options.get("overwrite", False)
    for path in filter(None, map(options.get, ("records", "plot"))):  # before the model is opened
        output_of(args, path, [options["data"], options.get("demonstrations")])
    result = evaluate(load_model(args), args.task, **options)
    if args.json:
        print(json.dumps(result))
        return
    if sections := result.get("sections"):
        print_table([list(section.values()) for section in sections], header=list(sections[0]))
        print()
    errors = {
        k: f"± {v:.4f}" for k, v in result.get("standard_errors", {}).items() if v is not None
    }
    rows = [*result["metrics"].items(), ("examples", result["examples"])]
    print_table([(name, value, errors.get(name, "")) for name, value in rows])
    print(f"\nProtocol of {result['task']}:")
    print_table([(f"  {key}", _shown(v)) for key, v in result["protocol"].items() if v is not None])


def _require_source(source: str) -> None:
    """Refuses what is no path, glob, prefix of parallel text, TFDS set or named set."""
    from jaxpt.data import catalogue, hub, tfds
    from jaxpt.utils.files import files_with_prefix

    is_pattern = source.startswith((tfds.PREFIX, hub.PREFIX)) or glob.has_magic(source)
    if not (is_pattern or catalogue.is_named(source) or files_with_prefix(source)):
        catalogue.locate(source)


def _shown(value: Any) -> Any:
    """A prompt's white space matters, so text that would hide some is quoted."""
    hides_space = isinstance(value, str) and (not value or value != " ".join(value.split()))
    return repr(value) if hides_space else value


def _task_options(task: str, arguments: list[str]) -> dict[str, Any]:
    """Reads `--name value`, `--name=value` and `--name` (true) by the task's signature."""
    from jaxpt.evaluation.registry import check_options, task_options
    from jaxpt.presets import parse_value

    known, options, rest = task_options(task), {}, list(arguments)
    while rest:
        flag, equals, text = rest.pop(0).partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        check_options(task, [name])
        kind = (typing.get_args(known[name]) or [known[name]])[0]
        if not equals and rest and not rest[0].startswith("--"):
            text = rest.pop(0)
        elif not equals and kind is bool:
            text = "true"
        elif not equals:
            raise UserError(f"{flag} needs a value.")
        options[name] = parse_value(flag, text, kind)
    return options


def add_generate_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--max-new-tokens", metavar="N", type=int, default=50, help="default: 50")
    parser.add_argument("--temperature", metavar="T", type=float)
    parser.add_argument(
        "--top-k", metavar="K", type=int, help="sample among the K most probable tokens"
    )
    parser.add_argument("--top-p", metavar="P", type=float, help="sample within probability P")
    parser.add_argument("--seed", metavar="S", type=int, default=0)
    parser.add_argument(
        "--stop", metavar="TEXT", action="append", default=[], help="end before TEXT; repeatable"
    )
    parser.add_argument("--beams", metavar="B", type=int, default=1, help="search with B beams")
    parser.add_argument(
        "--length-penalty", metavar="A", type=float, default=0.6, help="for --beams; default: 0.6"
    )


def run_generate(args: argparse.Namespace) -> None:
    """Prints a prompt and a language model's continuation of it.

        jaxpt generate openai-community/gpt2 "The capital of France" --temperature 0.8

    Without --temperature, --top-k, --top-p or --beams, the choice of tokens is greedy, or as an
    imported checkpoint declares it.
    """
    from jaxpt.models import LanguageModel, require

    model = require(load_model(args), LanguageModel, "generate")  # type: ignore[type-abstract]
    pieces = model.stream(
        args.prompt,
        args.max_new_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
        stop=args.stop,
        beams=args.beams,
        length_penalty=args.length_penalty,
    )
    # The prompt waits for the first piece, so that a mistake leaves nothing on standard output.
    print(printable(args.prompt + next(pieces, "")), end="", flush=True)
    for piece in pieces:
        print(printable(piece), end="", flush=True)
    print()


def add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("file", metavar="FILE", help="a file, or a named set's NAME:SPLIT")
    parser.add_argument(
        "--format",
        choices=_WRITERS,
        default="jsonl",
        help="jsonl by default; csv has a header; text is the predictions alone; glue is the file "
        "that GLUE's server takes",
    )
    parser.add_argument(
        "--keep",
        nargs="+",
        default=[],
        metavar="COLUMN",
        help="columns of a table to write before each prediction, in jsonl or csv",
    )


def run_predict(args: argparse.Namespace) -> None:
    """Writes a prediction for each row of a file, in order. An empty row has one too.

        jaxpt predict runs/reviews new.csv --format csv --keep id text > labelled.csv
        jaxpt predict runs/rte rte:test --format glue > RTE.tsv
        jaxpt predict runs/en-de news.en --format text > news.de

    The file is laid out like the training data, and needs no labels. For a model of single texts,
    it may also be plain text with one on each line. A pre-trained BERT fills in [MASK], and a
    translator translates every line.
    """
    from jaxpt.models import Predictor

    if args.keep and args.format not in ("jsonl", "csv"):
        raise UserError(f"--format {args.format} has no room for --keep. Use jsonl or csv.")
    _require_source(args.file)
    kept = _columns(args.file, args.keep) if args.keep else None
    model = load_model(args)
    if not isinstance(model, Predictor):
        raise UserError(
            f"{args.model} is {model.description}, which has no labels to predict. Teach it some: "
            f"jaxpt train classify --workdir DIR init={args.model} data.train=FILE"
        )
    records = model.predict_file(args.file)
    _WRITERS[args.format](records if kept is None else _joined(kept, records))


def _columns(file: str, names: Sequence[str]) -> Records:
    from jaxpt.data.held_out import held_out_source
    from jaxpt.data.labelled import read_columns
    from jaxpt.data.tables import MissingColumn
    from jaxpt.utils.spool import spooled

    try:
        return spooled(read_columns(held_out_source(file), names))
    except MissingColumn as error:
        raise UserError(f"{error} Or give --keep the names that are there.") from None


def _joined(kept: Records, records: Records) -> Records:
    for columns, record in itertools.zip_longest(kept, records):
        if columns is None or record is None:
            raise UserError("--keep needs a table with one row for each prediction. Leave it out.")
        if shared := columns.keys() & record.keys():
            raise UserError(f"The predictions have their own {min(shared)!r}. Keep other columns.")
        yield columns | record


def _write_json_lines(records: Records) -> None:
    for record in records:
        print(readable_json(record))


def _write_text(records: Records) -> None:
    for record in records:
        value = "" if record["prediction"] is None else record["prediction"]
        print(
            printable(" ".join(value.split())) if isinstance(value, str) else readable_json(value)
        )


def _write_csv(records: Records) -> None:
    for index, record in enumerate(records):
        columns: dict[str, Any] = {}
        for name, value in record.items():
            columns |= _flattened(name, value)
        if index == 0:
            print(csv_line(columns), end="")
        print(csv_line(columns.values()), end="")


def _flattened(name: str, value: Any) -> dict[str, Any]:
    """A dictionary, such as each label's probability, becomes one column for each key."""
    return (
        {f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value}
    )


def _write_glue(records: Records) -> None:
    for index, record in enumerate(records):
        prediction = record["prediction"]
        if isinstance(prediction, float):
            prediction = f"{min(max(prediction, _GLUE_SCORES[0]), _GLUE_SCORES[1]):.3f}"
        if index == 0:
            print("index\tprediction")
        print(f"{index}\t{spreadsheet_cell(prediction)}")


_WRITERS = {"jsonl": _write_json_lines, "csv": _write_csv, "text": _write_text, "glue": _write_glue}


def add_embed_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("file", metavar="FILE", help="a text a line, or a table")
    parser.add_argument("--column", metavar="NAME", help="of a table; default: text")
    parser.add_argument("--out", required=True, metavar="FILE", help="a .npz, .npy or .jsonl")
    add_overwrite_argument(parser)
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--pooled", action="store_true", help="one vector a line")
    what.add_argument("--all-layers", action="store_true", help="every layer, the top one last")


def run_embed(args: argparse.Namespace) -> None:
    """Writes an encoder's features for each line of a text file, or each row of a table.

        jaxpt embed MODEL lines.txt --out words.npz               (words, dim) for each line
        jaxpt embed MODEL lines.txt --out words.npz --all-layers  (layers, words, dim) for each line
        jaxpt embed MODEL lines.txt --out lines.npy --pooled      one matrix, with a row a line

    A line's words are what lies between its spaces. In a .npz, line 1 has the name "0". A name that
    ends in .jsonl gives JSON Lines.
    """
    from jaxpt.formats.features import features_of, spooled_texts, writer_for
    from jaxpt.models import require
    from jaxpt.utils.files import replacing

    write = writer_for(args.out, args.pooled)
    output = output_of(args, args.out, [args.file])

    from jaxpt.encoder import Encoder

    texts = spooled_texts(args.file, args.column)
    model, count = require(load_model(args), Encoder, "embed"), len(texts)
    # SIGTERM too removes the partial file.
    with stop_requests(), output.writing(), replacing(args.out) as file:
        write(file, features_of(model, texts, count, args.pooled, args.all_layers), count)
    notice(f"Wrote the features of {count:,} texts to {args.out}")


def add_neighbors_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("words", metavar="WORD", nargs="+")
    parser.add_argument(
        "--minus",
        metavar="WORD",
        nargs="+",
        action="extend",
        default=[],
        help="subtract these from the sum of the words",
    )
    parser.add_argument("--sum", action="store_true", help="add the words up into one query")
    parser.add_argument(
        "--topn", type=int, default=10, metavar="N", help="neighbours to show (default: 10)"
    )
    parser.add_argument("--plot", metavar="FILE", help="draw the words in a .png, .svg or .pdf")
    add_overwrite_argument(parser)
    uses = parser.add_argument_group("a word in context")
    uses.add_argument("--context", metavar="SENTENCE", help="a sentence that holds the word")
    uses.add_argument("--corpus", metavar="FILE", help="the text to search, a sentence a line")
    uses.add_argument(
        "--layer",
        type=int,
        metavar="N",
        help="the hidden states to compare, from 0 (default: the top)",
    )


def run_neighbors(args: argparse.Namespace) -> None:
    """Shows the words nearest to some words, with their cosines.

    jaxpt neighbors MODEL king paris                 each word's own neighbours
    jaxpt neighbors MODEL king woman --minus man     those of king + woman - man
    jaxpt neighbors MODEL german river --sum         those of german + river
    jaxpt neighbors MODEL king paris --plot map.png  a picture as well

    With a contextual encoder, it shows the uses of a word in a file that are nearest to one use:

    jaxpt neighbors MODEL play --context "She wrote a play." --corpus sentences.txt
    """
    if args.topn < 1:
        raise UserError(f"--topn must be at least 1, not {args.topn}.")
    if (args.context, args.corpus, args.layer) == (None, None, None):
        _show_words(args)
    else:
        _show_uses(args)


def _show_uses(args: argparse.Namespace) -> None:
    from jaxpt.data.readers import read_lines
    from jaxpt.evaluation.word_vectors import nearest_uses
    from jaxpt.models import require

    if args.context is None or args.corpus is None:
        raise UserError("To compare the uses of a word, give both --context and --corpus.")
    if len(args.words) > 1 or args.minus or args.sum or args.plot:
        raise UserError(
            "--context takes one WORD, and none of --minus, --sum and --plot. Quote a phrase."
        )

    from jaxpt.encoder import Encoder

    (word,), layer = args.words, -1 if args.layer is None else args.layer
    model = require(load_model(args), Encoder, "--context")
    nearest = nearest_uses(model, word, args.context, read_lines(args.corpus), args.topn, layer)
    if not nearest:
        raise UserError(f"{word!r} does not occur in {args.corpus}. Give a larger corpus.")
    rows = [(cosine, use.line, use.excerpt()) for cosine, use in nearest]
    print_table(rows, header=("cosine", "line", "use"))


def _show_words(args: argparse.Namespace) -> None:
    from jaxpt.formats.plots import draw_word_map, picture_format
    from jaxpt.models import WordVectors, require

    if args.plot:
        picture_format(args.plot)
        output = output_of(args, args.plot)

    from jaxpt.encoder import Encoder

    loaded = load_model(args)
    if isinstance(loaded, Encoder) and not isinstance(loaded, WordVectors):
        raise UserError(
            f"neighbors needs word vectors, not {loaded.description}, unless it is given a use of "
            "the word: add --context SENTENCE --corpus FILE."
        )
    model = require(loaded, WordVectors, "neighbors")

    queries = [args.words] if args.minus or args.sum else [[word] for word in args.words]
    answers, groups = {}, {}
    for positive in queries:
        title = printable(" - ".join([" + ".join(positive), *args.minus]))
        for word in [*positive, *args.minus]:
            if word not in model and not model[word].any():
                raise UserError(f"Training met neither {word!r} nor any of its n-grams.")
        answers[title] = model.most_similar(positive, args.minus, args.topn)
        groups[title] = [word for word, _ in answers[title]]
    asked = list(dict.fromkeys(args.words + args.minus))
    for word in asked:
        if word not in model:
            notice(f"{word!r} is not in the vocabulary. Its vector is made from its n-grams.")

    for number, (title, neighbours) in enumerate(answers.items()):
        if len(answers) > 1:
            print(f"\n{title}:" if number else f"{title}:")
        print_table(neighbours)
    if args.plot:
        with output.writing():
            draw_word_map(model, asked, groups, args.plot)
        notice(f"Wrote {args.plot}")


def add_attention_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("text", metavar="TEXT")
    parser.add_argument("--out", required=True, metavar="FILE", help="a .png, .svg or .pdf")
    add_overwrite_argument(parser)
    parser.add_argument("--layer", type=int, default=-1, metavar="N", help="default: the last")
    parser.add_argument("--heads", type=int, nargs="+", metavar="N", help="default: all")
    parser.add_argument(
        "--kind", help="a translator's encoder, decoder or cross attention (default: cross)"
    )


def run_attention(args: argparse.Namespace) -> None:
    """Draws the attention heads of one layer, with the tokens on the axes.

        jaxpt attention google-bert/bert-base-uncased "The cat sat on it." --out heads.png
        jaxpt attention runs/en-de "A dog runs." --kind encoder --layer 0 --heads 1 3 --out a.svg

    A row shows how one token distributes its attention. Layers and heads count from 0.
    """
    from jaxpt.formats.plots import draw_attention, picture_format
    from jaxpt.models import Attending, require

    picture_format(args.out)
    output = output_of(args, args.out)
    if not args.text.strip():
        raise UserError("TEXT is empty. Give a sentence.")
    if any("\ud800" <= character <= "\udfff" for character in args.text):
        raise UserError("TEXT is not valid UTF-8. Check the terminal's encoding.")
    model = require(load_model(args), Attending, "attention")  # type: ignore[type-abstract]
    maps = model.attention(args.text)
    kind = args.kind or ("cross" if "cross" in maps else next(iter(maps)))
    require_choice("--kind", kind, maps)
    weights, queries, keys = maps[kind]
    layer = _index("layer", args.layer, len(weights))
    numbers = [_index("head", n, weights.shape[1]) for n in args.heads or range(weights.shape[1])]
    heads = {number: weights[layer, number] for number in numbers}
    with output.writing():
        draw_attention(heads, queries, keys, f"{kind} attention, layer {layer}", args.out)
    notice(f"Wrote {args.out}")


def _index(what: str, number: int, count: int) -> int:
    if not -count <= number < count:
        raise UserError(f"The model has {what}s 0 to {count - 1}, and no {what} {number}.")
    return number % count


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--format", required=True, choices=FORMATS)
    parser.add_argument("--out", required=True, metavar="PATH", help="where to write")
    add_overwrite_argument(parser)


def run_export(args: argparse.Namespace) -> None:
    """Writes a model in another tool's format, whole or not at all.

        jaxpt export runs/skipgram --format word2vec --out vectors.txt
        jaxpt export glove.6B.100d.txt --format word2vec-binary --out vectors.bin.gz

    A file of vectors whose name ends in .gz, .bz2 or .xz is compressed.
    """
    output = output_of(args, args.out, is_folder=args.format in FOLDER_FORMATS)
    model = load_model(args)
    with stop_requests(), output.writing():  # so that SIGTERM too removes the partial file
        export(model, args.format, args.out)
    notice(f"Wrote {args.out}")
