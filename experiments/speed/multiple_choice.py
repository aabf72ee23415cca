"""Multiple choice by a language model: `jaxpt eval`, beside lm-evaluation-harness on transformers.

    python -m experiments.speed.multiple_choice --task race --limit 40

Both score one file of prompts and choices, made from a task, by summed log-probability in float32.
Each is timed from command to score in a fresh process: start-up, loading and compilation count.
The harness is spared the indexing of its own tasks, and runs at each batch size given; its best
time is the one compared. The target is half that time. Needs the `peers` extra
and lm-eval.
"""

import argparse
import json
import random
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from experiments.speed.measure import cores, markdown_table, measure

_ROOT = Path(__file__).parents[2]


def write_questions(path: Path, name: str, limit: int | None) -> None:
    """A seeded sample of a task's zero-shot prompts, with no white space around any text."""
    from jaxpt.evaluation.prompted.built_in import PROMPT_TASKS
    from jaxpt.evaluation.prompted.task import Reader

    task = PROMPT_TASKS[name]
    examples = [e for data in task.sources() for e in Reader(task).examples(data)]
    with path.open("w") as file:
        for one in random.Random(0).sample(examples, len(examples))[:limit]:
            choices = [(choice + one.ending).strip() for choice in one.choices]
            question = {"context": one.prompt.strip(), "choices": choices, "label": one.label}
            print(json.dumps(question), file=file)


def run_harness(model: str, data: Path, batch_size: int) -> dict[str, float]:
    import datasets
    import lm_eval
    import torch
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    rows = [json.loads(line) for line in data.read_text().splitlines()]
    task = {
        "task": "questions",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    }
    device = "cuda" if torch.cuda.is_available() else "cpu"
    scores = lm_eval.simple_evaluate(
        HFLM(model, dtype="float32", device=device, batch_size=batch_size),
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
        log_samples=False,
    )["results"]["questions"]
    return {"accuracy": scores["acc,none"], "accuracy_per_character": scores["acc_norm,none"]}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hugging Face GPT-2")
    tasks = ["hellaswag", "race", "storycloze", "arc-easy", "arc-challenge", "openbookqa"]
    parser.add_argument("--task", default=tasks[0], choices=tasks)
    parser.add_argument("--limit", type=int, metavar="N", help="draw N examples")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8], help="the harness's")
    parser.add_argument("--peer", type=Path, help=argparse.SUPPRESS)  # the harness's process
    args = parser.parse_args(arguments)
    model = str(Path(args.model).absolute()) if Path(args.model).exists() else args.model
    if args.peer:
        print(json.dumps({"metrics": run_harness(model, args.peer, args.batch_sizes[0])}))
        return

    with tempfile.TemporaryDirectory() as folder:
        write_questions(data := Path(folder, "questions.jsonl"), args.task, args.limit)
        ours = ["jaxpt", "eval", model, "multiple_choice", "--data", data, "--rule=sum", "--json"]
        peer = ["experiments.speed.multiple_choice", "--model", model, "--peer", data]
        commands = {"jaxpt": ours} | {
            f"harness, batch {size}": [*peer, "--batch-sizes", size] for size in args.batch_sizes
        }
        runs = {
            name: measure([sys.executable, "-m", *command], cwd=_ROOT)
            for name, command in commands.items()
        }
        count = len(data.read_text().splitlines())

    rows = []
    for name, run in runs.items():
        metrics = json.loads(run.stdout.splitlines()[-1])["metrics"]
        scores = [f"{metrics[key]:.4f}" for key in ("accuracy", "accuracy_per_character")]
        rows.append([name, f"{run.seconds:.1f}", f"{run.peak_bytes / 1e9:.1f}", *scores])
    print(f"{args.model} on {count:,} examples of {args.task}, with {cores()} cores\n")
    print(markdown_table(["", "seconds", "peak GB", "accuracy", "per character"], rows))
    seconds, *peers = (run.seconds for run in runs.values())
    print(f"\njaxpt takes {seconds / min(peers):.2f} of the harness's time. The target is 0.50.")


if __name__ == "__main__":
    main()
