"""Draws the attention heads of one layer, with the tokens on the axes.

    jaxpt attention google-bert/bert-base-uncased "The cat sat on it." --out heads.png
    jaxpt attention runs/translator "A dog runs." --kind encoder --layer 0 --heads 1 3 --out a.svg

A row shows how one token shares out its attention. Layers and heads count from 0.
"""

import argparse

from jaxpt.cli.common import add_model_arguments, load_model
from jaxpt.models import Attending, require
from jaxpt.utils.console import notice
from jaxpt.utils.errors import UserError, require_choice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("text", metavar="TEXT")
    parser.add_argument("--out", required=True, metavar="FILE", help="a .png, .svg or .pdf")
    parser.add_argument("--layer", type=int, default=-1, metavar="N", help="default: the last")
    parser.add_argument("--heads", type=int, nargs="+", metavar="N", help="default: all")
    parser.add_argument(
        "--kind", help="a translator's encoder, decoder or cross attention (default: cross)"
    )


def run(args: argparse.Namespace) -> None:
    from jaxpt.formats.plots import draw_attention, picture_format

    picture_format(args.out)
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
    draw_attention(heads, queries, keys, f"{kind} attention, layer {layer}", args.out)
    notice(f"Wrote {args.out}")


def _index(what: str, number: int, count: int) -> int:
    if not -count <= number < count:
        raise UserError(f"The model has {what}s 0 to {count - 1}, and no {what} {number}.")
    return number % count
