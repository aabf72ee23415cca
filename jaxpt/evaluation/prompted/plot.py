"""A score against the number of demonstrations, as in GPT-3's figure 1.2."""

from collections.abc import Mapping, Sequence
from typing import IO, Any


def plot_against_shots(
    file: IO[bytes], kind: str, title: str, metric: str, rows: Sequence[Mapping[str, Any]]
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    shots = [row["shots"] for row in rows]
    errors = [row["standard_error"] or 0 for row in rows]
    axes.errorbar(shots, [row[metric] for row in rows], errors, marker="o", capsize=3)
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    axes.set_xticks(shots, [_tick(row) for row in rows])
    axes.minorticks_off()
    axes.set(xlabel="demonstrations (K)", ylabel=f"{metric} ± standard error")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    figure.savefig(file, format=kind, dpi=150)


def _tick(row: Mapping[str, Any]) -> str:
    fitted = f"\n({row['mean_shots']:.1f} fit)" if row["dropped_demonstrations"] else ""
    return f"{row['shots']}{fitted}"
