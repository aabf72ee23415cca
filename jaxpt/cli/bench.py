"""`jaxpt bench`: runs the checks and the timings in a temporary folder, and prints the results."""

import argparse
import contextlib
import functools
import importlib.metadata
import json
import math
import os
import pathlib
import platform
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from jaxpt.cli.common import print_table
from jaxpt.utils.console import notice
from jaxpt.utils.devices import core_count, warn_of_a_fall_back
from jaxpt.utils.errors import JaxptError

_LIBRARIES = (
    *("jaxpt", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy"),
    *("libtpu", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"),
)


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        metavar="NAME",
        action="append",
        default=[],
        help="checks, speeds, a method, a kind of check, or KIND/METHOD; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run_bench(args: argparse.Namespace) -> None:
    """Checks that training is right on this device, and measures its speed. It needs no data.

        jaxpt bench
        jaxpt bench --only checks
        jaxpt bench --only speeds/gpt2 --only bert --json

    A failed check gives exit status 1, and does not stop the others.
    """
    from jaxpt.bench.workloads import select

    names = select(args.only)
    report = _describe_machine()
    device, show = report["device"], notice if args.json else functools.partial(print, flush=True)
    show("Device: {count} x {kind} ({platform}), {cores} host cores".format(**device))
    show(", ".join(f"{name} {version}" for name, version in report["versions"].items()) + "\n")
    warn_of_a_fall_back()
    report |= _run_all(names, show)
    if args.json:
        print(json.dumps(report, indent=2))
    elif report["speeds"]:
        print(f"\nA large matrix product: {report['matmul_flops_per_second'] / 1e9:,.0f} GFLOP/s")
        header = ("method", "tokens/s", "GFLOP/s", "of the product", "compile s", "peak MiB")
        print_table(map(_speed_row, report["speeds"]), header)
    if failed := [check["name"] for check in report["checks"] if not check["passed"]]:
        raise JaxptError(f"{len(failed)} failed: {', '.join(failed)}. Repeat one with --only NAME.")


def _describe_machine() -> dict[str, Any]:
    import jax

    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    first = jax.devices()[0]
    device = {"platform": first.platform, "kind": first.device_kind, "count": jax.device_count()}
    return {"device": device | {"cores": core_count()}, "versions": versions}


def _run_all(names: Sequence[str], show: Callable[[str], None]) -> dict[str, Any]:
    """The results, each also shown as it comes. A timing that crashes is a failed check."""
    import jax

    from jaxpt.bench import trainer
    from jaxpt.bench.checks import CHECKS, Skipped
    from jaxpt.bench.kernels import KERNELS
    from jaxpt.bench.workloads import settings_for

    report: dict[str, Any] = {"checks": [], "skipped": [], "speeds": []}
    matmul_rate, devices = functools.cache(trainer.matmul_rate), jax.device_count()

    def run_one(name: str, folder: pathlib.Path) -> dict[str, Any]:
        kind, method = name.split("/")
        if kind != "speeds":
            with _compilation_cache(str(folder / "compiled")):
                if kind == "kernels":
                    return KERNELS[method]()
                return CHECKS[kind](method, settings_for(method, "checked", folder, devices))
        size = "cpu" if jax.default_backend() == "cpu" else "accelerator"
        with _compilation_cache(None):
            report["matmul_flops_per_second"] = matmul_rate()
            settings = settings_for(method, size, folder, devices)
            return trainer.measure_speed(method, settings, matmul_rate())

    with (
        tempfile.TemporaryDirectory(prefix="jaxpt-bench-") as folder,
        mock.patch.dict(os.environ, JAXPT_CACHE_DIR=os.path.join(folder, "cache")),
    ):
        for name in names:
            try:
                result = run_one(name, pathlib.Path(folder))
            except Skipped as reason:
                result = {"reason": str(reason)}
            except Exception as error:
                notice(traceback.format_exc())
                result = {"passed": False, "exception": f"{type(error).__name__}: {error}"}
            show(_line(name, result))
            part = "checks" if "passed" in result else "skipped" if "reason" in result else "speeds"
            entry = {"name": name.removeprefix("speeds/") if part == "speeds" else name}
            report[part].append(entry | {key: _for_json(value) for key, value in result.items()})
    return report


def _for_json(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def _compilation_cache(folder: str | None) -> Iterator[None]:
    """Replaces the user's cache of compiled programs by another, or by none."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    def use(folder: str | None) -> None:
        jax.config.update("jax_compilation_cache_dir", folder)
        compilation_cache.reset_cache()

    users = jax.config.values["jax_compilation_cache_dir"]
    use(folder)
    try:
        yield
    finally:
        use(users)


def _line(name: str, result: dict[str, Any]) -> str:
    if "reason" in result:
        return f"skipped {name}: {result['reason']}"
    if "passed" not in result:
        return f"timed   {name}"
    evidence = (
        f"{key.replace('_', ' ')} {f'{value:.3g}' if isinstance(value, float) else value}"
        for key, value in result.items()
        if key != "passed" and not (result["passed"] and key.endswith(("tolerance", "weight")))
    )
    return f"{'passed' if result['passed'] else 'FAILED'}  {name}: {', '.join(evidence)}"


def _speed_row(speed: dict[str, Any]) -> tuple[Any, ...]:
    return (
        speed["name"],
        round(speed["tokens_per_second"]),
        f"{speed['flops_per_second'] / 1e9:,.1f}",
        f"{speed['matmul_fraction']:.1%}",
        f"{speed['compile_seconds']:.1f}",
        math.ceil(speed["peak_memory_bytes"] / 2**20),
    )
