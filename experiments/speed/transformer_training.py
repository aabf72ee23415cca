"""GPT-2 training speed: the real runner and data path, beside transformers under torch.compile.

    python -m experiments.speed.transformer_training CORPUS --tokenizer openai-community/gpt2

Both train the same shape with AdamW and clipping, without dropout, in bfloat16 on a GPU and in
float32 on a CPU. The peer gets random tokens that are already on its device. The first quarter of
the steps, which includes compilation, is not counted. Needs the `peers` extra.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from experiments.speed.measure import markdown_table, measure


def ours(args: argparse.Namespace, workdir: Path) -> float:
    settings = [
        f"data.train={args.corpus}",
        f"train.batch_size={args.batch_size}",
        f"train.steps={args.steps}",
        f"checkpoint.every_steps={args.steps}",
        f"log.every_steps={args.steps // 4}",
        "data.valid_share=0",
        "log.preview=[]",
        *([f"tokenizer.source={args.tokenizer}"] if args.tokenizer else []),
    ]
    config = f"gpt2:{args.variant}"
    measure([sys.executable, "-m", "jaxpt", "train", config, "--workdir", workdir, *settings])
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return statistics.harmonic_mean([line["tokens_per_second"] for line in lines][1:4])


def theirs(config: dict[str, Any]) -> float:
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    shape, steps = config["model"], config["train"]["steps"]
    peer_config = transformers.GPT2Config(
        n_layer=shape["layers"],
        n_embd=shape["dim"],
        n_head=shape["heads"],
        n_positions=shape["context"],
        vocab_size=config["tokenizer"]["vocab_size"],
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        use_cache=False,
    )
    model = transformers.GPT2LMHeadModel(peer_config).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, weight_decay=0.1, fused=True)
    compiled = torch.compile(model)
    batch = (config["train"]["batch_size"], shape["context"])
    ids = torch.randint(peer_config.vocab_size, batch, device=device)

    def train(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = compiled(input_ids=ids, labels=ids).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # waits for the device
        return count * ids.numel() / (time.perf_counter() - started)

    train(steps // 4)
    return train(steps // 4 * 3)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus")
    parser.add_argument("--variant", default="124m")
    parser.add_argument("--tokenizer", help="a MODEL; otherwise one is trained on the corpus")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=80)
    args = parser.parse_args()
    if args.steps < 4:
        parser.error("--steps must be at least 4")

    with tempfile.TemporaryDirectory() as folder:
        # Ours runs in a process of its own, which has given the GPU back when the peer starts.
        our_speed = ours(args, Path(folder))
        config = json.loads(Path(folder, "config.json").read_text())
        devices = json.loads(Path(folder, "run.json").read_text())["devices"]
    their_speed = theirs(config)
    print(f"gpt2:{args.variant}, batch {args.batch_size}, {devices['count']} x {devices['kind']}\n")
    rows = [
        ("jaxpt", f"{our_speed:,.0f}", f"{our_speed / their_speed:.2f}"),
        ("transformers, torch.compile", f"{their_speed:,.0f}", "1.00"),
    ]
    print(markdown_table(("", "Tokens/s", "Ratio"), rows))


if __name__ == "__main__":
    main()
