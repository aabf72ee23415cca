"""Shows the presets, the tasks and the tables or, given a config, its keys and values."""

import argparse
import json

from jaxpt.cli.common import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", nargs="?", help="a preset, or FILE.py[:VARIANT]"
    )


def run(args: argparse.Namespace) -> None:
    from jaxpt.config import flatten, plain
    from jaxpt.evaluation import task_names, task_needs, task_options
    from jaxpt.presets import load_config, preset_files
    from jaxpt.studies.tables.planning import table_files
    from jaxpt.utils.user_code import import_file

    if args.config:
        values = flatten(plain(load_config(args.config)))
        print_table([(key, json.dumps(value)) for key, value in sorted(values.items())])
        return

    presets = {name: import_file(file) for name, file in preset_files().items()}
    print_table(
        [
            (name, " ".join(getattr(module, "VARIANTS", ())), str(module.__doc__).splitlines()[0])
            for name, module in presets.items()
        ],
        header=("preset", "variants (the first is the default)", ""),
    )
    print()
    flags = {t: [f"--{name.replace('_', '-')}" for name in task_options(t)] for t in task_names()}
    print_table(
        [(task, task_needs(task), " ".join(options)) for task, options in flags.items()],
        header=("task", "needs", "options"),
    )
    print()
    tables = {name: import_file(file) for name, file in table_files().items()}
    summaries = [(name, str(module.__doc__).splitlines()[0]) for name, module in tables.items()]
    print_table(summaries, header=("table", ""))
