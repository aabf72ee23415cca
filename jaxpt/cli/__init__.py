"""The `jaxpt` command.

A command NAME is two functions in a module of this package: `add_NAME_arguments(parser)`, and
`run_NAME(args)`, whose docstring is its help. Heavy imports go inside `run_NAME`, after the checks
of its arguments, so that help and mistakes are quick.
"""

import argparse
import importlib
import inspect
import io
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from jaxpt.cli.common import devices_for
from jaxpt.utils.console import notice
from jaxpt.utils.errors import JaxptError, did_you_mean, is_storage_error
from jaxpt.utils.installation import is_installed
from jaxpt.utils.process import keep_compiled_programs, share_one_heap
from jaxpt.utils.signals import outlast_callbacks

# Each command's module, and its line in `jaxpt --help`.
COMMANDS = {
    "train": ("train", "train a model, or resume its run"),
    "eval": ("models", "score a model on a task"),
    "neighbors": ("models", "show the words nearest to some words"),
    "embed": ("models", "write an encoder's features for a file"),
    "predict": ("models", "label each example of a file"),
    "generate": ("models", "continue a prompt"),
    "attention": ("models", "draw what a model attends to"),
    "export": ("models", "write a model in another tool's format"),
    "sweep": ("studies", "train a config at many settings, and rank them"),
    "table": ("studies", "reproduce a paper's table, beside its figures"),
    "report": ("studies", "write a page that compares runs, sweeps or tables"),
    "fit": ("fit", "fit a scaling law to a sweep, a table or a CSV file"),
    "plan": ("train", "see whether a config fits a TPU, without one"),
    "bench": ("bench", "check that training is right on this device, and time it"),
    "tokenizer": ("data", "train a subword tokenizer, or encode and decode with one"),
    "data": ("data", "look at data sets, and clean or prepare a corpus"),
    "cache": ("cache", "show what the caches hold, or free them"),
    "list": ("train", "show the presets, the tasks and the tables"),
}


def _define(command: argparse.ArgumentParser, name: str, module: ModuleType) -> None:
    run = getattr(module, f"run_{name}")
    command.description = inspect.getdoc(run)
    command.formatter_class = argparse.RawDescriptionHelpFormatter
    command.set_defaults(run=run)
    getattr(module, f"add_{name}_arguments")(command)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="jaxpt",
        description="NLP pre-training, from word2vec to GPT, behind one JAX runner.",
        epilog="Start with: jaxpt train quickstart --workdir runs/quickstart",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (module, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        if name in arguments[:1]:
            _define(command, name, importlib.import_module(f"jaxpt.cli.{module}"))
    for name in set(arguments[:1]) - COMMANDS.keys():
        if name == "launch":
            module = "jaxpt.launch" if is_installed() else "launch"
            parser.error(f"the launcher is a program of its own: python -m {module} --help")
        if not name.startswith("-") and (hint := did_you_mean(name, COMMANDS)):
            parser.error(f"there is no command {name!r}.{hint}")
    args, extra = parser.parse_known_args(arguments)
    if "extra" in args:  # a command sets this default to read the remaining arguments itself
        args.extra = extra
    elif extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    return args


def _own_the_process() -> None:
    """Applies process-wide settings, which a program that calls `main` would not expect."""
    share_one_heap()
    outlast_callbacks()
    keep_compiled_programs()


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may not know every script
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = parse(sys.argv[1:] if arguments is None else arguments)
        if arguments is None and args.command != "cache":  # it would hold the compiled programs
            _own_the_process()
        with devices_for(args):
            args.run(args)
        sys.stdout.flush()
    except JaxptError as error:
        notice(f"jaxpt: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        notice("jaxpt: interrupted.")
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:  # a full disk, say: a traceback would add nothing
        notice(f"jaxpt: {error}")
        return 2 if isinstance(error, PermissionError | FileNotFoundError) else 1
    except Exception as error:
        if isinstance(error.__cause__, KeyboardInterrupt):  # while an extension was imported
            notice("jaxpt: interrupted.")
            return 130
        if not is_storage_error(error):
            raise
        notice(
            f"jaxpt: the bucket could not be used ({error}). Run the same command again; without "
            "credentials, first run `gcloud auth application-default login`."
        )
        return 1
    return 0
