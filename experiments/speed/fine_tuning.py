"""BERT's speed: the real commands, beside transformers on the same cores and the same batches.

    python -m experiments.speed.fine_tuning --init google-bert/bert-base-uncased --steps 40
    python -m experiments.speed.fine_tuning --pretrain CORPUS    # on a GPU

Fine-tuning is timed from command to score: start-up, compilation, training, one validation and one
save. The peer gets our batches already tokenised, each padded only to its longest example.
`--pretrain` first compares pre-training at 64 x 512, with dropout and real padding; without
`--init`, the nearly random model that results is then fine-tuned. Tokens/s counts no padding, and
is the median over twenty intervals. A GPU computes in bfloat16, and its peer also runs under
torch.compile. Needs the `peers` extra.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxpt
from experiments.speed.measure import cores, markdown_table, measure
from jaxpt.registry import method_class
from jaxpt.storage.run_folder import RunFolder
from jaxpt.tasks.batches import Examples, inference_batches

_JAXPT = [sys.executable, "-m", "jaxpt"]
_PEER = [sys.executable, Path(__file__).with_name("bert_peer.py")]
_INTERVALS = 20

Arrays = dict[str, np.ndarray]  # one batch, under the names that transformers takes
Row = tuple[str, float, float, float | None]  # program, tokens/s, seconds, accuracy


def ours(preset: str, workdir: Path, settings: list[str], steps: int) -> Row:
    cadence = [f"checkpoint.every_steps={steps}", f"log.every_steps={max(steps // _INTERVALS, 1)}"]
    command = [*_JAXPT, "train", preset, "--workdir", workdir, f"train.steps={steps}"]
    seconds = measure([*command, *cadence, *settings]).seconds
    lines = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    speed = statistics.median(line["tokens_per_second"] for line in lines if "loss" in line)
    metrics = json.loads((workdir / "results.json").read_text())["metrics"]
    return "jaxpt", speed, seconds, metrics.get("valid/accuracy")


def theirs(model: object, workdir: Path, batches: Path, compiled: bool) -> Row:
    job = measure([*_PEER, model, workdir / "config.json", batches, *["--compile"] * compiled])
    result = json.loads(job.stdout)
    name = "transformers, torch.compile" if compiled else "transformers"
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


def task_batch(batch: Any, labels: np.ndarray) -> Arrays:
    """Without our spare rows, and without the padding past the longest example."""
    rows, longest = batch["real"].sum(), batch["inputs"]["length"].max()
    inputs = _inputs({name: array[:rows, 0] for name, array in batch["inputs"].items()})
    return {name: array[:, :longest] for name, array in inputs.items()} | {"labels": labels[:rows]}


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


def _is_accelerated(workdir: Path) -> bool:
    return json.loads((workdir / "config.json").read_text())["precision"] == "bfloat16"


def _report(title: str, workdir: Path, rows: list[Row]) -> None:
    devices = json.loads((workdir / "run.json").read_text())["devices"]
    print(f"\n{title}; {devices['count']} x {devices['kind']}, {cores()} cores\n")
    header = ("", "Tokens/s", "Ours / this", "Whole job, s", "Accuracy")
    cells = [
        (
            name,
            f"{speed:,.0f}",
            f"{rows[0][1] / speed:.2f}",
            f"{seconds:.1f}",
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
    rows.append(theirs(exported, workdir, batches, compiled=_is_accelerated(workdir)))
    _report(f"Pre-training bert:{args.variant} (our job also tokenises)", workdir, rows)
    return exported


def fine_tune(args: argparse.Namespace, init: object, folder: Path) -> None:
    workdir = folder / "fine-tuned"
    rows = [ours(args.task, workdir, [f"init={init}", *args.set], args.steps)]
    task = _method_of(workdir)
    examples = Examples.of(task.encode(task.validation_records))
    labels = np.array([example.targets["label"] for example in examples.items])
    batches = _save(
        folder / "fine-tuning.npz",
        train=(task_batch(batch, batch["label"]) for batch in _training_batches(task)),
        valid=(
            task_batch(b, labels[group]) for group, b in inference_batches(examples, task.config)
        ),
    )
    modes = (False, True) if _is_accelerated(workdir) else (False,)
    rows += [theirs(init, workdir, batches, compiled) for compiled in modes]
    _report(f"{args.task} from {args.init or args.variant}, {args.steps} steps", workdir, rows)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--init", help="a Hugging Face BERT to fine-tune, by id or folder")
    parser.add_argument("--task", default="glue:mrpc", help="a preset with classes")
    parser.add_argument("--steps", type=int, default=345, help="default: MRPC's three epochs")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for it")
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
