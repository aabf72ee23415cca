"""Writes an encoder's features for a text file, with one entry for each of its lines.

    jaxpt embed MODEL lines.txt --out words.npz               an array (words, dim) a line
    jaxpt embed MODEL lines.txt --out words.npz --all-layers  an array (layers, words, dim) a line
    jaxpt embed MODEL lines.txt --out lines.npy --pooled      one matrix, with a row a line

A line's words are what lies between its spaces. In a .npz, line 1 has the name "0". A name that
ends in .jsonl gives JSON Lines.
"""

import argparse

from jaxpt.cli.common import add_model_arguments, check_output, load_model
from jaxpt.utils.signals import stop_requests


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("file", metavar="FILE", help="a text a line")
    parser.add_argument("--out", required=True, metavar="FILE", help="a .npz, .npy or .jsonl")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--pooled", action="store_true", help="one vector a line")
    what.add_argument("--all-layers", action="store_true", help="every layer, the top one last")


def run(args: argparse.Namespace) -> None:
    from jaxpt.encoder import Encoder
    from jaxpt.formats.features import features_of, spooled_lines, writer_for
    from jaxpt.models import require
    from jaxpt.utils.console import notice
    from jaxpt.utils.files import filling_temporary_folder, replacing

    write = writer_for(args.out, args.pooled)
    check_output("--out", args.out, args.model, [args.file])
    with filling_temporary_folder(), spooled_lines(args.file) as (lines, count):
        model = require(load_model(args), Encoder, "embed")  # type: ignore[type-abstract]
        with stop_requests(), replacing(args.out) as file:  # SIGTERM too removes the draft
            write(file, features_of(model, lines, count, args.pooled, args.all_layers), count)
    notice(f"Wrote the features of {count:,} lines to {args.out}")
