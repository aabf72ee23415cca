"""Translation training speed: the real runner and data path, beside `torch.nn.Transformer`.

    python -m experiments.speed.translation multi30k --variant tiny

Both train the same shape on the same batches, with tied embeddings, dropout, label smoothing and
Adam. On a GPU they use bfloat16 and the peer is under torch.compile; on a CPU they use float32. The
peer's batches are already on its device. Steps near the compilation of a shape are counted for
neither. Needs the `peers` extra.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from experiments.speed.measure import markdown_table, measure

_STEPS_PER_LINE = 10


def ours(args: argparse.Namespace, workdir: Path) -> list[float]:
    """The tokens per second of each line of the log."""
    settings = [
        *(f"data.train={args.data}", f"data.source={args.source}", f"data.target={args.target}"),
        *(f"train.steps={args.steps}", f"checkpoint.every_steps={args.steps}"),
        *(f"log.every_steps={_STEPS_PER_LINE}", "data.valid_share=0", *args.overrides),
    ]
    config = f"transformer:{args.variant}"
    measure([sys.executable, "-m", "jaxpt", "train", config, "--workdir", workdir, *settings])
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [line["tokens_per_second"] for line in lines if "loss" in line]


def reopened(workdir: Path) -> tuple[Any, list[Any]]:
    """The run's config, and the batches that it trained on."""
    os.environ["JAX_PLATFORMS"] = "cpu"  # the GPU is the peer's from here on
    from jaxpt.methods.transformer import Transformer
    from jaxpt.storage.run_folder import RunFolder

    run = RunFolder(workdir)
    config = run.config()
    dataset = Transformer(config, run.assets()).dataset()
    steps = range(config.train.steps or 0)
    return config, [dataset.batch(step, range(dataset.batch_size(step))) for step in steps]


def peer_model(config: Any) -> Any:
    import torch

    from jaxpt.methods.transformer import sinusoids

    shape = config.model

    class Translator(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            rows = config.tokenizer.vocab_size + -config.tokenizer.vocab_size % 128
            self.tokens = torch.nn.Embedding(rows, shape.dim)
            torch.nn.init.normal_(self.tokens.weight, std=shape.dim**-0.5)
            positions = torch.tensor(sinusoids(config.data.max_length, shape.dim))
            self.register_buffer("positions", positions)
            sizes = shape.dim, shape.heads, shape.layers, shape.layers, shape.mlp_dim
            self.transformer = torch.nn.Transformer(
                *sizes, shape.dropout, batch_first=True, norm_first=shape.pre_norm
            )
            # PyTorch drops in two more places than the paper does, which would only slow it.
            for name, module in self.transformer.named_modules():
                if isinstance(module, torch.nn.MultiheadAttention):
                    module.dropout = shape.attention_dropout
                elif name.endswith(".dropout"):
                    module.p = 0.0

        def embed(self, ids: Any) -> Any:
            x = self.tokens(ids) * shape.dim**0.5 + self.positions[: ids.shape[1]]
            return torch.nn.functional.dropout(x, shape.dropout)

        def forward(self, source: Any, source_length: Any, target: Any, target_length: Any) -> Any:
            places = torch.arange(source.shape[1], device=source.device)
            padding = places >= source_length[:, None].clamp(min=1)
            states = self.transformer(
                self.embed(source),
                self.embed(torch.nn.functional.pad(target[:, :-1], (1, 0))),
                tgt_mask=places[:, None] < places,
                tgt_is_causal=True,
                src_key_padding_mask=padding,
                memory_key_padding_mask=padding,
            )
            return torch.nn.functional.cross_entropy(
                states.flatten(0, 1) @ self.tokens.weight.T,
                target.masked_fill(places >= target_length[:, None], -100).ravel().long(),
                label_smoothing=config.train.label_smoothing,
            )

    return Translator()


def theirs(config: Any, warm_up: list[Any], timed: list[Any]) -> tuple[str, float]:
    """The peer's name, and the seconds that it takes over the timed batches."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = peer_model(config).to(device).train()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, (0.9, 0.98), fused=True)
    forward = torch.compile(model, dynamic=False) if device == "cuda" else model

    def train(batches: list[Any]) -> float:
        placed = [{k: torch.tensor(v, device=device) for k, v in b.items()} for b in batches]
        started = time.perf_counter()
        for batch in placed:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = forward(**batch)
            loss.backward()
            if config.optimizer.clip_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # waits for the device
        return time.perf_counter() - started

    train(warm_up)
    return "torch.nn.Transformer" + ", torch.compile" * (device == "cuda"), train(timed)


def _tokens(batches: list[Any]) -> int:
    return sum(int(b["source_length"].sum() + b["target_length"].sum()) for b in batches)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", help="as data.train")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--source", default="en")
    parser.add_argument("--target", default="de")
    parser.add_argument("--variant", default="base")
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_intermixed_args()

    with tempfile.TemporaryDirectory() as folder:
        speeds = ours(args, Path(folder))
        config, batches = reopened(Path(folder))
        devices = json.loads(Path(folder, "run.json").read_text())["devices"]
    firsts = {batch["source"].shape: step for step, batch in reversed(list(enumerate(batches)))}
    # A step is compiled before the one before it is logged.
    disturbed = {(step - back) // _STEPS_PER_LINE for step in firsts.values() for back in (0, 1)}
    lines = [
        (batches[line * _STEPS_PER_LINE :][:_STEPS_PER_LINE], speed)
        for line, speed in enumerate(speeds)
        if line not in disturbed
    ]
    if not lines:
        parser.error("every step was near a compilation; give more --steps")
    timed = [batch for some, _ in lines for batch in some]
    our_seconds = sum(_tokens(some) / speed for some, speed in lines)
    peer, seconds = theirs(config, [batches[step] for step in firsts.values()] * 2, timed)

    hardware = f"{devices['count']} x {devices['kind']}"
    print(f"transformer:{args.variant}, {len(timed)} steps, {hardware}\n")
    rows = [
        (name, f"{_tokens(timed) / taken:,.0f}", f"{seconds / taken:.2f}")
        for name, taken in (("jaxpt", our_seconds), (peer, seconds))
    ]
    print(markdown_table(("", "Tokens/s", "Ratio"), rows))


if __name__ == "__main__":
    main()
