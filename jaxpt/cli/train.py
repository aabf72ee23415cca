"""Trains a model. Run the same command again to resume.

    jaxpt train word2vec:skipgram --workdir runs/vectors data.train=corpus.txt model.dim=300

Any number of key=value arguments change the config. `jaxpt list CONFIG` shows its keys.
"""

import argparse
import os
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxpt.cli.common import join_flag_values, print_table
from jaxpt.utils import hosts
from jaxpt.utils.console import printable
from jaxpt.utils.signals import stop_requests

if TYPE_CHECKING:
    from jaxpt.models import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s CONFIG --workdir DIR [key=value ...]"
    parser.add_argument("config", metavar="CONFIG", help="a preset, or FILE.py[:VARIANT]")
    parser.add_argument("--workdir", metavar="DIR", required=True, help="the run folder")
    parser.add_argument(
        "--trust-code", action="store_true", help="let init be a run of an outside method"
    )
    parser.set_defaults(extra=[])


def run(args: argparse.Namespace) -> None:
    with stop_requests():  # importing JAX takes seconds, and a signal may come meanwhile
        from jaxpt.presets import load_config

        config = load_config(args.config, join_flag_values(args.extra))

        from jaxpt.storage.run_folder import RunFolder
        from jaxpt.training.train import train
        from jaxpt.utils.files import read_json

        model = train(config, args.workdir, trust_code=args.trust_code)
    results = read_json(RunFolder(args.workdir).results_file)
    print_table([("step", results["step"]), *results["metrics"].items()])
    if (best := results["best"]) and best["step"] != results["step"]:
        checkpoint = os.path.join(args.workdir, "checkpoints", str(best["step"]))
        print(printable(f"\nThe best {best['metric']}, {best['value']:.4f}, is {checkpoint}'s."))
    if hosts.count() == 1:
        _preview(model, [str(item) for item in config.log.preview], args.workdir)


def _preview(model: "Model", items: Sequence[str], workdir: str) -> None:
    """Shows what the model has learnt, and what to try next."""
    from jaxpt.models import LanguageModel, Translator, WordVectors
    from jaxpt.tasks.base import TaskModel

    commands = []
    if isinstance(model, WordVectors):
        words = [word for word in items if word in model]
        if words:
            print("\nNearest words:")
            near = [" ".join(other for other, _ in model.most_similar(w, topn=6)) for w in words]
            print_table([(f"  {word}:", others) for word, others in zip(words, near, strict=True)])
        commands = [
            ["neighbors", workdir, max((words or model.words)[:100], key=len)],
            ["eval", workdir, "analogy"],
            ["export", workdir, "--format", "word2vec", "--out", "vectors.txt"],
        ]
    elif isinstance(model, LanguageModel) and not model.generates:
        commands = [
            ["eval", workdir, "perplexity", "--data", "FILE"],
            ["embed", workdir, "FILE", "--out", "features.npz"],
        ]
    elif isinstance(model, LanguageModel):
        for prompt, text in zip(items, model.generate(items, 60, temperature=0.8), strict=True):
            print(f"\nA sample:\n{printable(prompt + text)}")
        commands = [
            ["generate", workdir, "Once upon a time", "--temperature", "0.8"],
            ["eval", workdir, "perplexity", "--data", "FILE"],
        ]
    elif isinstance(model, Translator):
        for source, translation in zip(items, model.translate(items), strict=True):
            print(f"\n{printable(source)}\n{printable(translation)}")
        commands = [
            ["predict", workdir, "FILE", "--format", "text"],
            ["eval", workdir, "translate", "--data", "PREFIX"],
            ["attention", workdir, "A sentence.", "--out", "attention.png"],
        ]
    elif isinstance(model, TaskModel):
        commands = [
            ["predict", workdir, "FILE"],
            ["eval", workdir, model.task.name, "--data", "FILE"],
        ]
    if commands:
        print("\nTry next:")
        for command in commands:
            print(printable(f"  jaxpt {shlex.join(command)}"))
