"""A first `pool` of many sentences, beside transformers on the same cores.

    python -m experiments.speed.pooling sentences.txt

Each side starts a process, loads the model, and embeds the first lines of the file in float32, with
nothing compiled before. The peer does what sentence-transformers does: batches of 32 texts of like
length, the mean of the top layer, and unit length. So the model must declare those two steps.
Needs the `peers` extra.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from experiments.speed.measure import cores, markdown_table, measure

_PEERS_BATCH = 32

Pool = Callable[[list[str]], np.ndarray]


def ours(name: str) -> Pool:
    import jaxpt

    model = jaxpt.load(name)
    assert isinstance(model, jaxpt.Encoder)
    return model.pool


def theirs(name: str) -> Pool:
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name).to(device).eval()

    @torch.inference_mode()
    def pool(texts: list[str]) -> np.ndarray:
        order, parts = np.argsort([-len(text) for text in texts]), []
        for start in range(0, len(texts), _PEERS_BATCH):
            group = [texts[index] for index in order[start : start + _PEERS_BATCH]]
            batch = tokenizer(group, padding=True, truncation=True, return_tensors="pt").to(device)
            states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
            parts.append(torch.nn.functional.normalize(states.sum(1)))
        return torch.cat(parts).cpu().numpy()[np.argsort(order)]

    return pool


_SIDES = {"jaxpt": ours, "transformers": theirs}


def one_side(args: argparse.Namespace) -> None:
    with args.file.open(encoding="utf-8") as lines:
        texts = list(itertools.islice(filter(None, map(str.strip, lines)), args.sentences))
    pool = _SIDES[args.side](args.model)
    started = time.perf_counter()
    vectors = pool(texts)
    print(json.dumps(time.perf_counter() - started))
    np.save(args.out, vectors)


def compare(args: argparse.Namespace) -> None:
    from huggingface_hub import snapshot_download

    if not Path(args.model).exists():  # so that neither side pays for the download
        snapshot_download(args.model, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    command = [sys.executable, "-m", __spec__.name, args.file, "--model", args.model]
    times: dict[str, list[tuple[float, float]]] = {side: [] for side in _SIDES}
    vectors = {}
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "vectors.npy"
        for _, side in itertools.product(range(args.repeats), _SIDES):
            job = measure([*command, "--sentences", args.sentences, "--side", side, "--out", out])
            times[side].append((json.loads(job.stdout), job.seconds))
            vectors[side] = np.load(out)
    medians = {
        side: [statistics.median(column) for column in zip(*found, strict=True)]
        for side, found in times.items()
    }
    our_call, our_job = medians["jaxpt"]
    rows = [
        (side, f"{call:.2f}", f"{call / our_call:.2f}", f"{job:.1f}", f"{job / our_job:.2f}")
        for side, (call, job) in medians.items()
    ]
    print(f"{len(vectors['jaxpt']):,} sentences with {args.model}; {cores()} cores\n")
    header = ("", "First call, s", "This / ours", "Whole job, s", "This / ours")
    print(markdown_table(header, rows))
    print(f"\nLargest difference: {np.abs(vectors['jaxpt'] - vectors['transformers']).max():.1e}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, help="a sentence a line")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3, help="in turns; the medians are shown")
    parser.add_argument("--side", choices=_SIDES, help=argparse.SUPPRESS)
    parser.add_argument("--out", help=argparse.SUPPRESS)
    args = parser.parse_args(arguments)
    (one_side if args.side else compare)(args)


if __name__ == "__main__":
    main()
