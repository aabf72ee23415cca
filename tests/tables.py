"""Helpers for tests of tables."""

import csv
import json

from tests import runs

HOSTILE = "=1+1|<script>a</script> 50% & $\\input{x}$ [b](c)\x1b"
PAIRS = "nab\tnad\t9\nnab\tvek\t2\nneb\tned\t8\nneb\tvab\t1\nnib\toug\t3\nnuk\tnum\t7\n"
SOURCE = """
from jaxpt import Cell, Run, Table

VALID = "data.valid=" + {valid!r}

def get_tables(scale, data_train={corpus!r}):
    def vectors(settings="", **keys):
        short = f"data.train={{data_train}} train.steps=8 checkpoint.every_steps=8"
        return Run("word2vec:tiny", f"{{short}} log.tensorboard=false {{settings}}", **keys)

    def score(model, paper=None, data={pairs!r}, **keys):
        return Cell(model, "similarity/spearman", paper, options={{"data": data}}, **keys)

    return [Table({title!r}, {rows}, source="A paper", {more})]
"""


def write_table(folder, rows, title="Pairs", more=""):
    """A table's file over tiny word vectors. `rows` is code that calls `vectors` and `score`."""
    corpus, pairs = runs.write_corpus(folder / "corpus.txt"), folder / "pairs.txt"
    pairs.write_text(PAIRS)
    names = {"corpus": str(corpus), "pairs": str(pairs), "title": title}
    (folder / "valid.txt").write_text("a nab will vad the oag\nthe neb will vek a oem now\n" * 20)
    names["valid"] = str(folder / "valid.txt")
    (folder / "mine.py").write_text(SOURCE.format(rows=rows, more=more, **names))
    return folder / "mine.py"


def cells_of(workdir):
    with open(workdir / "table.csv", newline="") as file:
        return list(csv.DictReader(file))


def endings_of(workdir):
    """When each job ended, which changes if it is done again."""
    files = workdir.glob("*/*/outcome.json")
    return {file.parent.name: json.loads(file.read_text())["ended"] for file in files}
