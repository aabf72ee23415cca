"""BERT's speed: the real commands, beside transformers on the same cores and the same examples.

    python -m experiments.speed.fine_tuning --init google-bert/bert-base-uncased --steps 40
    python -m experiments.speed.fine_tuning --init sentence-transformers/all-MiniLM-L6-v2
    python -m experiments.speed.fine_tuning --pretrain CORPUS    # on a GPU

Fine-tuning is timed from command to score: start-up, compilation, training, one validation and one
save. The peer gets our examples already tokenised, in batches of our size that are padded only to
their longest: shuffled, as in a plain loop, and on a CPU also grouped by length. On a CPU it runs
in float32, and also under autocast if we compute in bfloat16.
`--pretrain` first compares pre-training at 64 x 512, with dropout and real padding; without
`--init`, the nearly random model that results is then fine-tuned. Tokens/s counts no padding, and
is the median over twenty intervals. A GPU computes in bfloat16, and its peer also runs under
torch.compile. Needs the `peers` extra.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxpt
from experiments.speed.measure import cores, markdown_table, measure
from jaxpt.encoder import pad
from jaxpt.registry import method_class
from jaxpt.storage.run_folder import RunFolder
from jaxpt.tasks.batches import Example

_JAXPT = [sys.executable, "-m", "jaxpt"]
_PEER = [sys.executable, Path(__file__).with_name("bert_peer.py")]
_CPU_PEERS = ("float32", "autocast", "grouped")
_INTERVALS = 20
_BATCHES_SORTED_TOGETHER = 50  # as in transformers' LengthGroupedSampler

Arrays = dict[str, np.ndarray]  # one batch, under the names that transformers takes
Row = tuple[str, float, float, float | None]  # program, tokens/s, seconds, accuracy


def ours(preset: str, workdir: Path, settings: list[str], steps: int) -> Row:
    cadence = [f"checkpoint.every_steps={steps}", f"log.every_steps={max(steps // _INTERVALS, 1)}"]
    command = [*_JAXPT, "train", preset, "--workdir", workdir, f"train.steps={steps}"]
    seconds = measure([*command, *cadence, *settings]).seconds
    lines = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    speed = statistics.median(line["tokens_per_second"] for line in lines if "loss" in line)
    metrics = json.loads((workdir / "results.json").read_text())["metrics"]
    return f"jaxpt, {_precision(workdir)}", speed, seconds, metrics.get("valid/accuracy")


def theirs(
    model: object, workdir: Path, batches: Path, precision: str, compiled: bool, note: str = ""
) -> Row:
    options = ["--precision", precision, *["--compile"] * compiled]
    job = measure([*_PEER, model, workdir / "config.json", batches, *options])
    result = json.loads(job.stdout)
    name = f"transformers, {precision}{', torch.compile' * compiled}{note}"
    return name, statistics.median(result["speeds"]), job.seconds, result["accuracy"]


def _method_of(workdir: Path) -> Any:
    run = RunFolder(workdir)
    return method_class(run.config().method)(run.config(), run.assets())


def _training_batches(method: Any) -> Iterator[Any]:
    dataset, train = method.dataset(), method.config.train
    return (dataset.batch(step, range(train.batch_size)) for step in range(train.steps))


def _inputs(batch: Any) -> Arrays:
    is_real = np.arange(batch["ids"].shape[1]) < batch["length"][:, None]
    return {
        "input_ids": batch["ids"],
        "token_type_ids": batch["segments"],
        "attention_mask": is_real,
    }


def task_batch(examples: Sequence[Example]) -> Arrays:
    """With no padding past the longest example."""
    shape = len(examples), max(example.length for example in examples)
    inputs = _inputs(pad([example.inputs[0] for example in examples], shape))
    return inputs | {"labels": np.array([example.targets["label"] for example in examples])}


def epoch(examples: Sequence[Example], size: int, seed: int, grouped: bool) -> list[Arrays]:
    """Every example once, in batches of `size`."""
    random = np.random.default_rng(seed)
    order = [examples[index] for index in random.permutation(len(examples))]
    if grouped:
        for start in range(0, len(order), together := size * _BATCHES_SORTED_TOGETHER):
            part = slice(start, start + together)
            order[part] = sorted(order[part], key=lambda example: example.length)
    starts = random.permutation(range(0, len(order), size))
    return [task_batch(order[start : start + size]) for start in starts]


def pretraining_batch(batch: Any) -> Arrays:
    labels, (rows, slots) = np.full_like(batch["ids"], -100), np.nonzero(batch["scored"])
    labels[rows, batch["positions"][rows, slots]] = batch["targets"][rows, slots]
    return _inputs(batch) | {"labels": labels, "next_sentence_label": ~batch["follows"]}


def _save(path: Path, **splits: Iterable[Arrays]) -> Path:
    arrays: dict[str, Any] = {
        f"{split} {number} {name}": array
        for split, batches in splits.items()
        for number, batch in enumerate(batches)
        for name, array in batch.items()
    }
    np.savez(path, **arrays)
    return path


def _precision(workdir: Path) -> str:
    return json.loads((workdir / "config.json").read_text())["precision"]


def _devices(workdir: Path) -> dict[str, Any]:
    return json.loads((workdir / "run.json").read_text())["devices"]


def _is_accelerated(workdir: Path) -> bool:
    return _devices(workdir)["kind"] != "cpu"


def _report(title: str, workdir: Path, rows: list[Row]) -> None:
    devices = _devices(workdir)
    print(f"\n{title}; {devices['count']} x {devices['kind']}, {cores()} cores\n")
    header = ("", "Tokens/s", "Ours / this", "Whole job, s", "This / ours", "Accuracy")
    cells = [
        (
            name,
            f"{speed:,.0f}",
            f"{rows[0][1] / speed:.2f}",
            f"{seconds:.1f}",
            f"{seconds / rows[0][2]:.2f}",
            "-" if accuracy is None else f"{accuracy:.3f}",
        )
        for name, speed, seconds, accuracy in rows
    ]
    print(markdown_table(header, cells), flush=True)


def pretrain(args: argparse.Namespace, folder: Path) -> Path:
    """Reports the speeds, and returns our model in the layout of transformers."""
    workdir, exported = folder / "pretrained", folder / "exported"
    settings = [f"data.train={args.pretrain}", "data.valid_share=0", "data.final_share=1"]
    settings.append(f"train.batch_size={args.pretrain_batch_size}")
    rows = [ours(f"bert:{args.variant}", workdir, settings, args.pretrain_steps)]
    measure([*_JAXPT, "export", workdir, "--format", "hf", "--out", exported])
    training = map(pretraining_batch, _training_batches(_method_of(workdir)))
    batches = _save(folder / "pretraining.npz", train=training)
    rows.append(theirs(exported, workdir, batches, _precision(workdir), _is_accelerated(workdir)))
    _report(f"Pre-training bert:{args.variant} (our job also tokenises)", workdir, rows)
    return exported


def fine_tune(args: argparse.Namespace, init: object, folder: Path) -> None:
    workdir = folder / "fine-tuned"
    rows = [ours(args.task, workdir, [f"init={init}", *args.set], args.steps)]
    task = _method_of(workdir)
    training, size = task.dataset().members.items, task.config.train.batch_size
    valid = epoch(list(task.encode(task.validation_records)), size, 0, grouped=True)

    def saved(name: str, grouped: bool) -> Path:
        epochs = (epoch(training, size, seed, grouped) for seed in itertools.count())
        train = itertools.islice(itertools.chain.from_iterable(epochs), args.steps)
        return _save(folder / f"{name}.npz", train=train, valid=valid)

    shuffled, precision = saved("shuffled", grouped=False), _precision(workdir)
    if _is_accelerated(workdir):
        rows += [theirs(init, workdir, shuffled, precision, compiled) for compiled in (False, True)]
    else:
        if "float32" in args.peers:
            rows.append(theirs(init, workdir, shuffled, "float32", False))
        if "autocast" in args.peers and precision != "float32":
            rows.append(theirs(init, workdir, shuffled, precision, False))
        if "grouped" in args.peers:
            grouped = saved("grouped", grouped=True)
            rows.append(theirs(init, workdir, grouped, precision, False, ", grouped by length"))
    _report(f"{args.task} from {args.init or args.variant}, {args.steps} steps", workdir, rows)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--init", help="a Hugging Face BERT to fine-tune, by id or folder")
    parser.add_argument("--task", default="glue:mrpc", help="a preset with classes")
    parser.add_argument("--steps", type=int, default=345, help="default: MRPC's three epochs")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for it")
    parser.add_argument(
        "--peers", nargs="+", choices=_CPU_PEERS, default=_CPU_PEERS, help="on a CPU"
    )
    parser.add_argument("--pretrain", metavar="CORPUS")
    parser.add_argument("--variant", default="base")
    parser.add_argument("--pretrain-batch-size", type=int, default=64)
    parser.add_argument("--pretrain-steps", type=int, default=100)
    args = parser.parse_args(arguments)
    if not (args.init or args.pretrain):
        parser.error("give --init, --pretrain or both")

    jax.config.update("jax_platforms", "cpu")  # the GPU belongs to the jobs, one at a time
    if args.init:
        jaxpt.load(args.init)  # so that neither job pays for the download
    with tempfile.TemporaryDirectory() as name:
        pretrained = pretrain(args, Path(name)) if args.pretrain else None
        fine_tune(args, args.init or pretrained, Path(name))


if __name__ == "__main__":
    main()
