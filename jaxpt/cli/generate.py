"""Prints a prompt and a language model's continuation of it.

    jaxpt generate openai-community/gpt2 "The capital of France" --temperature 0.8

The choice of tokens is greedy unless --temperature, --top-k or --top-p is given.
"""

import argparse

from jaxpt.cli.common import add_model_arguments, load_model, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--max-new-tokens", metavar="N", type=int, default=50, help="default: 50")
    parser.add_argument("--temperature", metavar="T", type=float)
    parser.add_argument("--top-k", metavar="K", type=int, help="sample among the K likeliest")
    parser.add_argument("--top-p", metavar="P", type=float, help="sample within probability P")
    parser.add_argument("--seed", metavar="S", type=int, default=0)


def run(args: argparse.Namespace) -> None:
    from jaxpt.core.interfaces import LanguageModel, require

    model = require(load_model(args), LanguageModel, "generate")  # type: ignore[type-abstract]
    (continuation,) = model.generate(
        [args.prompt],
        args.max_new_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
    )
    print(printable(args.prompt + continuation))
