"""Writes a prediction for each example of a file, one on each line and in order.

    jaxpt predict runs/reviews new.csv --format csv > labelled.csv
    jaxpt predict runs/rte rte:test --format glue > RTE.tsv
    jaxpt predict runs/en-de news.en --format text > news.de

The file is laid out like the training data, and needs no labels. For a model of single texts, it
may also be plain text with one on each line. A pre-trained BERT fills in [MASK], and a translator
translates every line.
"""

import argparse
from collections.abc import Iterable
from typing import Any

from jaxpt.cli.common import add_model_arguments, load_model
from jaxpt.core.display import csv_line, printable, readable_json, spreadsheet_cell
from jaxpt.core.errors import UserError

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


def run(args: argparse.Namespace) -> None:
    from jaxpt.core.interfaces import Predictor

    model = load_model(args)
    if not isinstance(model, Predictor):
        raise UserError(
            f"{args.model} is {model.description}, which has no labels to predict. Teach it some: "
            f"jaxpt train classify --workdir DIR init={args.model} data.train=FILE"
        )
    _WRITERS[args.format](model.predict_file(args.file))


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
