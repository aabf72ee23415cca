"""Scores a model on a task, and says how.

    jaxpt eval runs/vectors analogy
    jaxpt eval openai-community/gpt2 perplexity --data book.txt --stride 512
    jaxpt eval openai-community/gpt2 arc-easy --shots 0,1,8 --plot arc.png

TASK is a name, or a Python file that defines a `jaxpt.PromptTask`. A task's own options are flags
too. `jaxpt list` shows the tasks and their options.
"""

import argparse
import json
import typing
from typing import Any

from jaxpt.cli.common import add_model_arguments, check_output, load_model, print_table
from jaxpt.utils.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("task", metavar="TASK")
    parser.add_argument("--data", metavar="PATH", help="a file, or a data set's name")
    parser.add_argument("--limit", metavar="N", type=int, help="score N examples only")
    parser.add_argument(
        "--shots", metavar="K", help="demonstrations in a language model's prompts: 5, or 0,1,8"
    )
    parser.add_argument("--seed", metavar="S", type=int, help="for tasks that draw at random")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(extra=[])


def run(args: argparse.Namespace) -> None:
    from jaxpt.evaluation import evaluate
    from jaxpt.presets import parse_value

    options = {"data": args.data, "limit": args.limit, "seed": args.seed}
    options |= _task_options(args.task, args.extra)
    if args.shots is not None:
        options["shots"] = parse_value("--shots", args.shots, tuple)
    for name in filter(options.get, ("records", "plot")):
        data = _files(options["data"], options.get("demonstrations"))
        check_output(f"--{name}", options[name], args.model, data)
    result = evaluate(load_model(args), args.task, **options)
    if args.json:
        print(json.dumps(result))
        return
    if sections := result.get("sections"):
        print_table([list(section.values()) for section in sections], header=list(sections[0]))
        print()
    errors = {
        k: f"± {v:.4f}" for k, v in result.get("standard_errors", {}).items() if v is not None
    }
    rows = [*result["metrics"].items(), ("examples", result["examples"])]
    print_table([(name, value, errors.get(name, "")) for name, value in rows])
    print(f"\nProtocol of {result['task']}:")
    print_table([(f"  {key}", _shown(v)) for key, v in result["protocol"].items() if v is not None])


def _files(*sources: str | None) -> list[str]:
    """What lies behind folders, globs, prefixes of parallel text and the names of data sets."""
    from jaxpt.data import catalogue
    from jaxpt.data.corpus import files_of
    from jaxpt.utils.files import files_with_prefix

    names = []
    for source in filter(None, sources):
        try:
            names += files_of(source)
        except UserError:  # if it is no prefix either, the task will say so
            names += files_with_prefix(source)
    sets = [catalogue.CATALOGUE[n.partition(":")[0]] for n in names if catalogue.is_named(n)]
    found = (catalogue.find(one, file) for one in sets for file in one.splits.values())
    return [*names, *(str(path) for path in found if path)]


def _shown(value: Any) -> Any:
    """A prompt's white space matters, so text that would hide some is quoted."""
    hides_space = isinstance(value, str) and (not value or value != " ".join(value.split()))
    return repr(value) if hides_space else value


def _task_options(task: str, arguments: list[str]) -> dict[str, Any]:
    """Reads `--name value`, `--name=value` and `--name` (true) by the task's signature."""
    from jaxpt.evaluation import check_options, task_options
    from jaxpt.presets import parse_value

    known, options, rest = task_options(task), {}, list(arguments)
    while rest:
        flag, equals, text = rest.pop(0).partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        check_options(task, [name])
        kind = (typing.get_args(known[name]) or [known[name]])[0]
        if not equals and rest and not rest[0].startswith("--"):
            text = rest.pop(0)
        elif not equals and kind is bool:
            text = "true"
        elif not equals:
            raise UserError(f"{flag} needs a value.")
        options[name] = parse_value(flag, text, kind)
    return options
