"""The actions of `jaxpt data` that run on workers: `prepare` and `clean`."""

import argparse
import contextlib
import os
import shlex
from typing import TYPE_CHECKING, Any

from jaxpt.cli.common import add_overwrite_argument, join_flag_values, output_of, print_table
from jaxpt.utils.devices import core_count
from jaxpt.utils.errors import UserError

if TYPE_CHECKING:
    from jaxpt.data.cleaning import Rules
    from jaxpt.data.workers import Workers

_SIMILARITY = 0.8


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text}")
    return int(text)


def _option(text: str) -> tuple[str, str]:
    name, _, value = text.lstrip("-").partition("=")
    if not name or "\n" in text:
        raise argparse.ArgumentTypeError(f"must be an option of sbatch, as NAME=VALUE, not {text}")
    return name, value


def add_actions(actions: Any) -> None:
    prepare = actions.add_parser(
        "prepare",
        help="tokenise a corpus once, for training without the text",
        usage="%(prog)s CONFIG data.train=CORPUS --out DIR [key=value ...]",
        allow_abbrev=False,
    )
    prepare.set_defaults(action=_prepare, extra=[])
    add = prepare.add_argument
    add("config", metavar="CONFIG", help="a preset, or FILE.py[:VARIANT]")
    add("--out", required=True, metavar="DIR", help="a new folder, on disk or in a bucket")
    add("--trust-code", action="store_true", help="let init be a run of a custom method")
    _add_rules(prepare)("--dedup", choices=("exact", "near"), help="drop duplicates")
    _add_workers(prepare)

    clean = actions.add_parser("clean", help="drop short, unpopular and repeated documents")
    clean.set_defaults(action=_clean)
    add = clean.add_argument
    add("corpus", metavar="CORPUS")
    add("--out", required=True, metavar="FILE", help="JSON Lines, compressed if named so")
    add("--removed", metavar="FILE", help="also write what is dropped, and why")
    add_overwrite_argument(clean)
    add("--text-field", default="text", help="as data.text_field")
    add("--sentences", action="store_true", help="write a sentence a line, for BERT and ELMo")
    _add_rules(clean)("--keep-similar", action="store_true", help="drop only exact duplicates")
    _add_workers(clean)


def _add_rules(parser: argparse.ArgumentParser) -> Any:
    add = parser.add_argument_group("removing documents").add_argument
    add("--min-words", type=positive, metavar="N")
    add("--max-words", type=positive, metavar="N")
    add("--score-field", metavar="FIELD", help="a field with a score, such as a link's karma")
    add("--min-score", type=float, metavar="S", help="default: 3, as for WebText")
    add("--similarity", type=float, help=f"of near duplicates: 0.6 to 1; default: {_SIMILARITY}")
    add(
        "--decontaminate",
        action="append",
        default=[],
        metavar="SET",
        help="drop what shares 13 words in a row with a named set or a file; may be repeated",
    )
    return add


def _add_workers(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("where it runs").add_argument
    add("--workers", type=positive, metavar="N", help="default: this machine's cores")
    add("--executor", choices=("local", "slurm", "ray"), default="local")
    add(
        "--slurm",
        action="append",
        default=[],
        type=_option,
        metavar="NAME=VALUE",
        help="an option of sbatch; partition and time are needed",
    )


def _workers(args: argparse.Namespace) -> "Workers":
    from jaxpt.data.workers import Workers

    if args.executor != "local" and not args.workers:
        raise UserError(f"--executor {args.executor} needs --workers N.")
    return Workers(args.workers or core_count(), args.executor, dict(args.slurm))


def _rules(args: argparse.Namespace, dedup: str | None, min_words: int) -> "Rules":
    from jaxpt.data.cleaning import Rules

    if args.min_score is not None and not args.score_field:
        raise UserError("--min-score needs --score-field, to say which field holds the score.")
    similarity = _SIMILARITY if args.similarity is None else args.similarity
    if not 0.6 <= similarity <= 1:
        raise UserError(f"--similarity must be from 0.6 to 1, not {similarity}.")
    return Rules(
        min_words=args.min_words or min_words,
        max_words=args.max_words,
        score_field=args.score_field,
        min_score=Rules.min_score if args.min_score is None else args.min_score,
        drops_exact_duplicates=bool(dedup),
        similarity=similarity if dedup == "near" else None,
        evaluation_sets=tuple(args.decontaminate),
        sentences=vars(args).get("sentences", False),
    )


def _prepare(args: argparse.Namespace) -> None:
    from jaxpt.presets import checked, load_config

    checked(config := load_config(args.config, join_flag_values(args.extra)))
    if args.similarity is not None and args.dedup != "near":
        raise UserError("--similarity needs --dedup near.")
    workers, rules = _workers(args), _rules(args, args.dedup, min_words=0)
    os.environ["JAX_PLATFORMS"] = "cpu"  # the chips may be in use, and nothing here needs them

    from jaxpt.training.prepare import prepare

    asked = None if rules == type(rules)() else rules
    manifest = prepare(config, args.out, workers, asked, trust_code=args.trust_code)
    rows = [("files read", f"{len(manifest.sources['train']['parts']):,}")] * (not asked)
    rows += [("size", f"{manifest.size / 1e6:,.1f} MB")]
    rows += [(f"removed, {why}", f"{count:,}") for why, count in manifest.removed.items()]
    print_table(rows)
    keys = [key for key in ("data.train", "data.valid") if manifest.config[key]]
    others = [one for one in join_flag_values(args.extra) if one.partition("=")[0] not in keys]
    command = ["jaxpt", "train", args.config, *others, *map(manifest.setting, keys)]
    print(f"\nTo train on it:\n  {shlex.join(command)} --workdir DIR")


def _clean(args: argparse.Namespace) -> None:
    workers = _workers(args)  # first, since it says so if datatrove is missing

    from jaxpt.data.cleaning import clean
    from jaxpt.data.corpus import Corpus
    from jaxpt.storage.outputs import require_distinct

    rules = _rules(args, "exact" if args.keep_similar else "near", min_words=1)
    require_distinct(args.out, args.removed)
    with contextlib.ExitStack() as outputs:
        for path in filter(None, (args.out, args.removed)):
            read = [args.corpus, *args.decontaminate]
            outputs.enter_context(output_of(args, path, read).writing())
        corpus = Corpus(args.corpus, args.text_field)
        counts = clean(corpus, rules, workers, args.out, args.removed)
    print_table(counts.items(), ("documents", "count"))
