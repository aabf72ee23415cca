"""The `jaxpt` command.

Each command is a module with `add_arguments(parser)` and `run(args)`. It imports what is heavy
inside `run`, so that help is quick.
"""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from jaxpt.cli.devices import devices_for
from jaxpt.utils.console import notice
from jaxpt.utils.errors import JaxptError, did_you_mean, is_storage_error
from jaxpt.utils.process import share_one_heap
from jaxpt.utils.signals import outlast_callbacks

COMMANDS = {
    "train": "train a model, or resume its run",
    "eval": "score a model on a task",
    "neighbors": "show the words nearest to some words",
    "embed": "write an encoder's features for a file",
    "predict": "label each example of a file",
    "generate": "continue a prompt",
    "attention": "draw what a model attends to",
    "export": "write a model in another tool's format",
    "sweep": "train a config at many settings, and rank them",
    "table": "reproduce a paper's table, beside its figures",
    "report": "write a page about a run, a sweep or a table",
    "plan": "see whether a config fits a TPU, without one",
    "tokenizer": "train a subword tokenizer, or encode and decode with one",
    "data": "look at data sets and corpora",
    "list": "show the presets, the tasks and the tables",
}


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="jaxpt",
        description="NLP pre-training, from word2vec to GPT, behind one JAX runner.",
        epilog="Start with: jaxpt train quickstart --workdir runs/quickstart",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        if name in arguments[:1]:
            module = importlib.import_module(f"jaxpt.cli.{name}")
            command.description = module.__doc__
            command.formatter_class = argparse.RawDescriptionHelpFormatter
            command.set_defaults(run=module.run)
            module.add_arguments(command)
    for name in set(arguments[:1]) - COMMANDS.keys():
        if not name.startswith("-") and (hint := did_you_mean(name, COMMANDS)):
            parser.error(f"there is no command {name!r}.{hint}")
    args, extra = parser.parse_known_args(arguments)
    if "extra" in args:  # a command sets this default to read the remaining arguments itself
        args.extra = extra
    elif extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    return args


def _own_the_process() -> None:
    """Settings that a program which calls us would not expect."""
    from jaxpt.utils.process import keep_compiled_programs

    share_one_heap()
    outlast_callbacks()
    keep_compiled_programs()


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may not know every script
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = _parse(sys.argv[1:] if arguments is None else arguments)
        if arguments is None:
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
