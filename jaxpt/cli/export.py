"""Writes a model in another tool's format, whole or not at all.

    jaxpt export runs/skipgram --format word2vec --out vectors.txt
    jaxpt export glove.6B.100d.txt --format word2vec-binary --out vectors.bin.gz

A file of vectors whose name ends in .gz, .bz2 or .xz is compressed.
"""

import argparse
import os

from jaxpt.cli.common import add_model_arguments, load_model
from jaxpt.core.errors import UserError
from jaxpt.core.progress import notice
from jaxpt.formats.export import FORMATS, export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--format", required=True, choices=FORMATS)
    parser.add_argument("--out", required=True, metavar="PATH", help="where to write")


def run(args: argparse.Namespace) -> None:
    from jaxpt.core.files import as_path

    if os.path.realpath(as_path(args.out)) == os.path.realpath(as_path(args.model)):
        raise UserError(f"--out {args.out} would replace the model itself. Give another name.")
    export(load_model(args), args.format, args.out)
    notice(f"Wrote {args.out}")
