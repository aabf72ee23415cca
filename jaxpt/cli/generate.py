"""Prints a prompt and a language model's continuation of it.

    jaxpt generate openai-community/gpt2 "The capital of France" --temperature 0.8

The choice of tokens is greedy unless --temperature, --top-k, --top-p or --beams is given.
"""

import argparse

from jaxpt.cli.common import add_model_arguments, load_model
from jaxpt.utils.console import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--max-new-tokens", metavar="N", type=int, default=50, help="default: 50")
    parser.add_argument("--temperature", metavar="T", type=float)
    parser.add_argument("--top-k", metavar="K", type=int, help="sample among the K likeliest")
    parser.add_argument("--top-p", metavar="P", type=float, help="sample within probability P")
    parser.add_argument("--seed", metavar="S", type=int, default=0)
    parser.add_argument(
        "--stop", metavar="TEXT", action="append", default=[], help="end before TEXT; repeatable"
    )
    parser.add_argument("--beams", metavar="B", type=int, default=1, help="search with B beams")
    parser.add_argument(
        "--length-penalty", metavar="A", type=float, default=0.6, help="for --beams; default: 0.6"
    )


def run(args: argparse.Namespace) -> None:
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
