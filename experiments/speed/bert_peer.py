"""The peer of fine_tuning.py: trains a BERT with transformers, on a run's settings and examples."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np


def read_batches(path: Path, device: str) -> dict[str, list[dict[str, Any]]]:
    import torch

    splits: dict[str, dict[str, Any]] = {"train": {}, "valid": {}}
    for key, array in np.load(path).items():
        split, number, name = key.split()
        splits[split].setdefault(number, {})[name] = torch.from_numpy(array).long().to(device)
    return {split: list(batches.values()) for split, batches in splits.items()}


def main() -> None:
    import torch
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("config", type=Path)
    parser.add_argument("batches", type=Path)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], required=True)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    config = json.loads(args.config.read_text())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batches = read_batches(args.batches, device)
    train, valid = batches["train"], batches["valid"]

    torch.manual_seed(config["seed"])
    if config["method"] == "bert":
        model = transformers.BertForPreTraining.from_pretrained(args.model)
    else:
        classes = 1 + max(int(batch["labels"].max()) for batch in train + valid)
        kind = transformers.BertForSequenceClassification
        model = kind.from_pretrained(args.model, num_labels=classes)
    model.to(device).train()
    forward = torch.compile(model) if args.compile else model
    precision = torch.autocast(device, torch.bfloat16, enabled=args.precision == "bfloat16")
    settings = config["optimizer"]
    optimizer = torch.optim.AdamW(
        model.parameters(), settings["learning_rate"], eps=settings["eps"], fused=True
    )
    warmup = round(config["schedule"]["warmup"] * len(train))
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, warmup, len(train))

    speeds, interval = [], config["log"]["every_steps"]
    for first in range(0, len(train), interval):
        started, group = time.perf_counter(), train[first : first + interval]
        for batch in group:
            with precision:
                loss = forward(**batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings["clip_norm"])
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        tokens = int(sum(batch["attention_mask"].sum() for batch in group))  # waits for the GPU
        speeds.append(tokens / (time.perf_counter() - started))

    model.eval()
    right: list[bool] = []
    with torch.inference_mode(), precision:
        for batch in valid:
            right += (model(**batch).logits.argmax(-1) == batch["labels"]).tolist()
    model.save_pretrained(args.batches.with_suffix(""))
    print(json.dumps({"speeds": speeds, "accuracy": sum(right) / len(right) if right else None}))


if __name__ == "__main__":
    main()
