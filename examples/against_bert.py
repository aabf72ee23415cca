"""A table in one file: a new objective beside BERT's, at one cost, fine-tuned on chunking.

jaxpt table examples/against_bert.py --scale smoke --trust-code
"""

import pathlib
import shlex

from jaxpt import Cell, Run, Table

OBJECTIVES = {
    "Masked tokens": "bert:tiny-long",
    "Replaced tokens": str(pathlib.Path(__file__).with_name("replaced_tokens.py")),
}


def get_tables(scale: str, data_train: str = "wikitext-2") -> list[Table]:
    briefly, seeds = ("train.steps=4", 1) if scale == "smoke" else ("", 3)

    def row(config: str) -> dict[str, Cell]:
        encoder = Run(config, f"data.train={shlex.quote(data_train)} {briefly}", flops=2e13)
        settings = f"optimizer.learning_rate=1e-3 data.buckets=1 {briefly}"
        tagger = Run("conll2000", settings, init=encoder, seeds=seeds)
        return {"FLOPs": Cell(encoder, "cost/flops"), "chunking": Cell(tagger, "conll2000/f1")}

    return [Table("Objectives", {name: row(config) for name, config in OBJECTIVES.items()})]
