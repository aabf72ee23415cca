"""The command `fit`."""

import argparse
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxpt.cli.common import add_overwrite_argument
from jaxpt.utils.console import aligned, printable

_MAX_LISTED = 10  # of the runs that were left out
_CONSTANTS = ("E", "A", "B", "alpha", "beta")
_UNKNOWN = "not determined"


def add_fit_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a sweep, a table, a CSV file, or some runs")
    many: dict[str, Any] = {"action": "append", "default": []}
    add("--budget", metavar="FLOPS", help="find the best size for it; may be repeated", **many)
    add("--predict", metavar="N,D", help="predict the loss, as for 70B,1.4T; likewise", **many)
    add("--by", metavar="KEY", help="fit a law to each value of a key or a column", **many)
    add("--max-flops", metavar="FLOPS", help="predict the runs above it, and fit only the others")
    add("--metric", metavar="NAME", help="the loss or its column; by default valid/loss")
    add(
        "--size",
        choices=("parameters", "flops"),
        default="parameters",
        help="N is all trained parameters (the default), or a sixth of a token's FLOPs",
    )
    add("--plot", metavar="FILE", help="draw the iso-FLOP curves, as .svg, .png or .pdf")
    add_overwrite_argument(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the result as JSON")
    form.add_argument("--latex", action="store_true", help="print it as a table in LaTeX")
    add("--trust-code", action="store_true", help="count the costs of a custom method's older runs")


def run_fit(args: argparse.Namespace) -> None:
    """Fits the scaling law L = E + A / N^alpha + B / D^beta, of N parameters and D tokens.

        jaxpt fit runs/sizes --budget 1e21 --plot isoflops.pdf
        jaxpt fit losses.csv --predict 70B,1.4T --json
        jaxpt fit runs/adamw runs/muon --latex > laws.tex

    A CSV has the columns parameters, tokens (or flops) and loss. Diverged and unfinished runs are
    left out. With several recipes, it says how much compute each saves against the first.
    """
    from jaxpt.studies.scaling.fit import fit

    names = "by", "metric", "max_flops", "size", "plot", "overwrite", "trust_code"
    options = {name: getattr(args, name) for name in names}
    pairs = [text.split(",") for text in args.predict]
    result = fit(*args.sources, budgets=args.budget, predict=pairs, **options)
    if args.json:
        print(json.dumps(result, indent=2))
    elif args.latex:
        print(_latex(result), end="")
    else:
        print(printable("\n".join(_lines(result))))


def _latex(result: Mapping[str, Any]) -> str:
    """A column for each recipe."""
    from jaxpt.studies import latex
    from jaxpt.studies.names import without_paths

    laws = [result, *result["others"]]
    columns = [dict(_quantities(law)) for law in laws]
    for one in result["savings"]:
        column = columns[[law["name"] for law in laws].index(one["recipe"])]
        column[f"Compute multiplier at {one['flops']:.3g} FLOPs"] = _estimate(one, "factor", "#.3g")
    labels = dict.fromkeys(label for column in columns for label in column)
    is_open = any(_UNKNOWN in cell for column in columns for cell in column.values())
    rows = [["", *(law["name"] for law in laws)]]
    for label in labels:
        row = label, *(column.get(label, "") for column in columns)
        rows.append([re.sub(r"e\+0?", "e", cell).replace(_UNKNOWN, "?") for cell in row])
    notes = [f"{law['name']}: {note}" for law in laws for note in law["notes"]]
    shorten = without_paths([*rows[0], *notes])

    def escape(text: str) -> str:
        return latex.escape(shorten(text))

    caption = (
        rf"{escape(result['metric'])} $= E + A / N^\alpha + B / D^\beta$, "
        + escape(f"with {result['level']:.0%} intervals in brackets.")
        + " $N$ is a sixth of a token's FLOPs." * (result["size"] == "flops")
        + " A question mark is a value that the runs do not determine." * is_open
    )
    return latex.table(caption, [list(map(escape, row)) for row in rows], list(map(escape, notes)))


def _quantities(law: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    def loss(label: str, one: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        yield label, _estimate(one, "loss")
        if one["loss"] and _beyond(one):
            yield f"{label}, beyond the runs by", f"{one['beyond']:,.1f}×"

    left_out = len(law["left_out"])
    yield "Runs", f"{law['runs']:,}" + f", and {left_out:,} left out" * bool(left_out)
    yield "RMS error", f"{law['rms_error']:.2%}"
    for name in _CONSTANTS:
        yield {"alpha": "α", "beta": "β"}.get(name, name), _estimate(law, name)
    for one in law["optimal"]:
        budget = f"at {one['flops']:.3g} FLOPs"
        yield f"Best N {budget}", _estimate(one, "parameters", ".3g")
        yield f"Best D {budget}", _estimate(one, "tokens", ".3g")
        yield from loss(f"Loss {budget}", one)
    measured = dict[str, list[str]]()  # seeds share a size and a length
    for one in law["predictions"]:
        point = f"at N={one['parameters']:.3g}, D={one['tokens']:.3g}"
        yield from loss(f"Predicted {point}", one)
        if "run" in one:
            measured.setdefault(point, []).append(f"{one['measured']:#.4g}")
            yield f"Measured {point}", ", ".join(measured[point])


def _lines(result: Mapping[str, Any]) -> Iterator[str]:
    level = f"{result['level']:.0%}"
    yield f"{result['metric']} = E + A / N^alpha + B / D^beta, with {level} intervals in brackets"
    for law in (result, *result["others"]):
        yield from ("", *_law_lines(law))
    yield from [""] * bool(result["savings"])
    yield from map(_saving, result["savings"])


def _law_lines(law: Mapping[str, Any]) -> Iterator[str]:
    yield f"{law['name']}: {law['runs']:,} runs, with an RMS error of {law['rms_error']:.2%}"
    yield from aligned([name, _estimate(law, name)] for name in _CONSTANTS)
    if law["undetermined"]:
        yield (
            f"These runs cannot determine {', '.join(law['undetermined'])}. Add sizes and lengths "
            "over a wider range, or more seeds."
        )
    cost = law["flops_per_token"]
    power = "" if f"{cost['power']:.3f}" == "1.000" else f"^{cost['power']:.3f}"
    yield f"\nA token costs {cost['factor']:.3g} N{power} FLOPs."
    if law["size_exponent"] is not None:
        yield f"The best N grows as FLOPs^{_estimate(law, 'size_exponent', '.3f')}."
    rows = [
        [
            f"{one['flops']:.3g}",
            *(_estimate(one, name, ".3g") for name in ("parameters", "tokens")),
            _estimate(one, "loss"),
            _beyond(one) if one["parameters"] else "",
        ]
        for one in law["optimal"]
    ]
    yield from aligned([["budget", "best N", "tokens", "loss", ""], *rows])
    if predictions := law["predictions"]:
        header = ["N", "tokens", "FLOPs", "predicted loss", "measured", "error", ""]
        yield from ("", *aligned([header, *map(_prediction, predictions)]))
    if left_out := law["left_out"]:
        yield "\nLeft out:"
        yield from (f"  {one['run']}: {one['reason']}" for one in left_out[:_MAX_LISTED])
        if len(left_out) > _MAX_LISTED:
            yield f"  and {len(left_out) - _MAX_LISTED:,} more, which --json lists"
    yield from [""] * bool(law["notes"]) + law["notes"]


def _estimate(fields: Mapping[str, Any], name: str, form: str = "#.4g") -> str:
    def text(value: float | None) -> str:
        return "any" if value is None else format(value, form).rstrip(".")

    value = _UNKNOWN if fields[name] is None else text(fields[name])
    return f"{value} [{', '.join(map(text, fields['intervals'][name]))}]"


def _beyond(fields: Mapping[str, Any]) -> str:
    return f"{fields['beyond']:,.1f}x beyond the runs" if fields["beyond"] >= 1.05 else ""


def _prediction(one: Mapping[str, Any]) -> list[Any]:
    counts = (f"{one[name]:.3g}" for name in ("parameters", "tokens", "flops"))
    check = [f"{one['measured']:#.4g}", f"{one['error']:+.2%}"] if "run" in one else [None, None]
    return [*counts, _estimate(one, "loss"), *check, _beyond(one)]


def _saving(one: Mapping[str, Any]) -> str:
    verdict = (
        f"{one['better']} is better" if one["better"] else "The runs show neither to be better"
    )
    if one["factor"] and (beyond := _beyond(one)):
        verdict += f", judged at sizes or lengths {beyond}"
    return (
        f"The compute multiplier of {one['recipe']} over {one['baseline']}, at the latter's loss "
        f"for {one['flops']:.3g} FLOPs: {_estimate(one, 'factor', '#.3g')}. {verdict}."
    )
