"""Greedy generation with GPT-2, prefill included, beside transformers.

    python -m experiments.speed.generation --batch-sizes 1 16
    python -m experiments.speed.generation --batch-sizes 1 64 --new-tokens 128  # on a GPU

Both go from texts to texts in float32, with a key-value cache. The prompts are random words, so
that they share no prefix. A first call, which includes compilation, is reported apart. Needs the
`peers` extra.
"""

import argparse
import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from experiments.speed.measure import cores, markdown_table, measure

Generate = Callable[[list[str]], list[str]]

_WORDS = (
    "river house green music paper winter doctor market little engine story garden police "
    "morning table science window letter forest yellow island coffee student bridge"
)


def ours(model_name: str, new_tokens: int) -> tuple[Generate, str]:
    import jax

    import jaxpt

    model: Any = jaxpt.load(model_name)
    model.tokenizer.end_of_text = -1  # so that every row makes all of its tokens
    return lambda prompts: model.generate(prompts, new_tokens), jax.devices()[0].device_kind


def theirs(model_name: str, new_tokens: int) -> tuple[Generate, str]:
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name).to(device).eval()
    model.generation_config.eos_token_id = None
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token

    def generate(prompts: list[str]) -> list[str]:
        inputs = tokenizer(prompts, return_tensors="pt", padding=True).to(device)
        with torch.inference_mode():
            ids = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
        return tokenizer.batch_decode(ids[:, -new_tokens:], clean_up_tokenization_spaces=False)

    return generate, device


SIDES = {"jaxpt": ours, "transformers": theirs}


def run_side(args: argparse.Namespace) -> dict[str, Any]:
    generate, device = SIDES[args.side](args.model, args.new_tokens)
    words, results = _WORDS.split(), []
    for size in args.batch_sizes:
        draw = random.Random(size)
        prompts = [" " + " ".join(draw.choices(words, k=args.prompt_words)) for _ in range(size)]
        seconds = []
        for _ in range(1 + args.repeats):
            started = time.perf_counter()
            texts = generate(prompts)
            seconds.append(time.perf_counter() - started)
        speed = size * args.new_tokens / statistics.median(seconds[1:])
        results.append({"speed": speed, "first": seconds[0], "texts": texts})
    return {"device": device, "results": results}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--prompt-words", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(*args.batch_sizes, args.prompt_words, args.new_tokens, args.repeats) < 1:
        parser.error("every number must be at least 1")
    if args.side:
        print(json.dumps(run_side(args)))
        return

    # Each runs in a process of its own, which has given the GPU back when the other starts.
    command = [sys.executable, "-m", "experiments.speed.generation", *sys.argv[1:], "--side"]
    jobs = (measure([*command, side]) for side in SIDES)
    us, them = (json.loads(job.stdout.splitlines()[-1]) for job in jobs)
    print(
        f"{args.model}, {args.prompt_words} words in and {args.new_tokens} tokens out; "
        f"jaxpt on {us['device']}, transformers on {them['device']}, {cores()} cores\n"
    )
    rows = [
        (
            size,
            f"{our['speed']:,.1f}",
            f"{their['speed']:,.1f}",
            f"{our['speed'] / their['speed']:.2f}",
            f"{our['first']:.1f} / {their['first']:.1f}",
            f"{sum(map(str.__eq__, our['texts'], their['texts']))} of {size}",
        )
        for size, our, their in zip(args.batch_sizes, us["results"], them["results"], strict=True)
    ]
    header = (
        "Batch",
        "jaxpt tokens/s",
        "transformers tokens/s",
        "Ratio",
        "First call, s",
        "Same text",
    )
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
