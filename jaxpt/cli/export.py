"""Writes a model in another tool's format, whole or not at all.

    jaxpt export runs/skipgram --format word2vec --out vectors.txt
    jaxpt export glove.6B.100d.txt --format word2vec-binary --out vectors.bin.gz

A file of vectors whose name ends in .gz, .bz2 or .xz is compressed.
"""

import argparse

from jaxpt.cli.common import add_model_arguments, check_output, load_model
from jaxpt.formats.export import FORMATS, export
from jaxpt.utils.console import notice
from jaxpt.utils.signals import stop_requests


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--format", required=True, choices=FORMATS)
    parser.add_argument("--out", required=True, metavar="PATH", help="where to write")


def run(args: argparse.Namespace) -> None:
    check_output("--out", args.out, args.model)
    model = load_model(args)
    with stop_requests():  # so that SIGTERM too removes the draft
        export(model, args.format, args.out)
    notice(f"Wrote {args.out}")
