"""Writes a prediction for each example of a file, one on each line and in order.

    jaxpt predict runs/reviews new.csv --format csv --keep id text > labelled.csv
    jaxpt predict runs/rte rte:test --format glue > RTE.tsv
    jaxpt predict runs/en-de news.en --format text > news.de

The file is laid out like the training data, and needs no labels. For a model of single texts, it
may also be plain text with one on each line. A pre-trained BERT fills in [MASK], and a translator
translates every line.
"""

import argparse
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from jaxpt.cli.common import add_model_arguments, load_model
from jaxpt.utils.console import csv_line, printable, readable_json, spreadsheet_cell
from jaxpt.utils.errors import UserError

Records = Iterable[dict[str, Any]]

_GLUE_SCORES = 0.0, 5.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def run(args: argparse.Namespace) -> None:
    from jaxpt.models import Predictor

    if args.keep and args.format not in ("jsonl", "csv"):
        raise UserError(f"--format {args.format} has no room for --keep. Use jsonl or csv.")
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
    from jaxpt.data import catalogue
    from jaxpt.data.labelled import as_text
    from jaxpt.data.tables import read_table

    rows = read_table(catalogue.locate(file), [{name: name for name in names}])
    return [{name: as_text(place, name, values[name]) for name in names} for place, values in rows]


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
        value = record["prediction"]
        print(
            printable(" ".join(value.split())) if isinstance(value, str) else readable_json(value)
        )


def _write_csv(records: Records) -> None:
    for index, record in enumerate(records):
        columns: dict[str, Any] = {}
        for name, value in record.items():
            columns |= _spread(name, value)
        if index == 0:
            print(csv_line(columns), end="")
        print(csv_line(columns.values()), end="")


def _spread(name: str, value: Any) -> dict[str, Any]:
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
