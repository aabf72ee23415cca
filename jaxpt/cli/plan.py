"""Compiles a config's training step for a TPU, and says whether it fits. It needs no TPU or data.

    jaxpt plan gpt2:124m --accelerator v5e-8 model.scan=true

Any number of key=value arguments change the config. Unless they give a mesh, one is chosen.
"""

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING

from jaxpt.cli.common import print_table
from jaxpt.utils.accelerators import find_accelerator
from jaxpt.utils.errors import UserError

if TYPE_CHECKING:
    from jaxpt.training.plan import Plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s CONFIG --accelerator NAME [--json] [key=value ...]"
    parser.add_argument("config", metavar="CONFIG", help="a preset, or FILE.py[:VARIANT]")
    parser.add_argument(
        "--accelerator", metavar="NAME", required=True, help="such as v4-32, v5e-8, v5p-128, v6e-8"
    )
    parser.add_argument(
        "--utilisation",
        type=float,
        default=0.4,
        metavar="SHARE",
        help="the share of the peak rate that the hours assume (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--hlo", metavar="FILE", help="write the compiled program there, as text")
    parser.add_argument(
        "--trust-code", action="store_true", help="let init be a run of an outside method"
    )
    parser.set_defaults(extra=[])


def run(args: argparse.Namespace) -> None:
    accelerator = find_accelerator(args.accelerator)
    if not 0 < args.utilisation <= 1:
        raise UserError(f"--utilisation is a share above 0 and up to 1, not {args.utilisation}.")

    from jaxpt.cli.common import join_flag_values
    from jaxpt.presets import load_config
    from jaxpt.training.plan import keep_off_the_tpu, plan
    from jaxpt.utils.files import write_bytes

    keep_off_the_tpu(accelerator)  # a config's file may compute
    config = load_config(args.config, join_flag_values(args.extra))
    result, program = plan(config, accelerator, args.utilisation, args.trust_code)
    if args.hlo and program:
        write_bytes(args.hlo, (program.as_text() or "").encode())
    if args.json:
        print(json.dumps(dataclasses.asdict(result)))
    else:
        _show(result)


def _show(plan: "Plan") -> None:
    def gib(size: int | None) -> str | None:
        return None if size is None else f"{size / 2**30:,.2f} GiB"

    hours = None
    if plan.hours is not None:
        hours = (
            f"{plan.hours:,.1f}, for {plan.steps:,} such steps at {plan.utilisation:.0%} of peak"
        )
    settings = " ".join(f"mesh.{axis}={size}" for axis, size in plan.mesh.items())
    print_table(
        [
            ("accelerator", f"{plan.accelerator}: {plan.chips} chip(s) on {plan.hosts} host(s)"),
            ("parameters", plan.parameters),
            ("FLOPs of the largest step", f"{plan.flops_per_step:.3g}"),
            ("hours", hours),
            ("mesh", settings),
            ("batch", plan.batch_size),
            ("micro-batch", plan.micro_batch_size),
            ("state per chip", gib(plan.state_bytes)),
            ("step per chip", gib(plan.memory_bytes)),
            ("available per chip", gib(plan.available_bytes)),
            ("fits", "yes" if plan.fits else "no"),
        ]
    )
    if plan.micro_batch_size:
        settings += f" train.micro_batch_size={plan.micro_batch_size}"
    print(f"\n{plan.advice or f'To train as planned, add: {settings}'}")
