"""Times our word vectors beside their peers, on the same cores and with the same settings.

    python -m experiments.speed.word_vectors --corpus text8 --glove GloVe/build --out speed.json
    python -m experiments.speed.word_vectors skipgram cbow --large-batch     # on an accelerator
    python -m experiments.speed.word_vectors skipgram --repeat 10            # ours alone

Each job is a fresh process with an empty cache, timed from the text file to vectors on disk.
Afterwards, `jaxpt eval` scores them all on the Google analogies. "Training words/s" counts the
corpus's words, before subsampling, once for each pass. It leaves out reading the vocabulary,
counting co-occurrences, and our first log interval, which holds the compiling, with the last.
With --peer-epochs, the peers do another job than ours, and only that rate is reported for them.
"""

import argparse
import dataclasses
import functools
import importlib.util
import json
import os
import platform
import re
import shlex
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxpt.data.catalogue import locate
from jaxpt.data.corpus import Corpus
from jaxpt.formats.export import export
from jaxpt.models import WordVectors
from jaxpt.utils.console import notice, warn
from jaxpt.utils.errors import UserError, require_choice
from jaxpt.utils.files import write_json

from .measure import Failed, Measured, cores, markdown_row, markdown_table, measure

DIM, WINDOW, NEGATIVES, SUBSAMPLE, MIN_COUNT, EPOCHS = 100, 5, 5, 1e-4, 5, 5
GLOVE_WINDOW, X_MAX, GLOVE_PASSES = 10, 10, 15
WORDS_PER_LINE = 1000
OPEN_DIM = 300

_PREDICTING = (
    f"model.window={WINDOW} model.negatives={NEGATIVES} data.subsample={SUBSAMPLE} "
    f"train.epochs={EPOCHS}"
)
_HIERARCHICAL = f"model.objective=hierarchical_softmax {_PREDICTING}"
_COUNTING = f"model.window={GLOVE_WINDOW} model.x_max={X_MAX} train.epochs={GLOVE_PASSES}"
# Per case, the arguments of `jaxpt train`: as a rule, and with --large-batch.
OURS = {
    "skipgram": (f"word2vec:skipgram {_PREDICTING}", f"word2vec:large_batch {_PREDICTING}"),
    "cbow": (
        f"word2vec:cbow {_PREDICTING}",
        "word2vec:large_batch model.architecture=cbow model.shared_negatives=32 "
        f"optimizer.learning_rate=0.2 {_PREDICTING}",
    ),
    "hierarchical": (f"word2vec:skipgram {_HIERARCHICAL}", f"word2vec:large_batch {_HIERARCHICAL}"),
    "fasttext": (f"fasttext {_PREDICTING}", f"fasttext:large_batch {_PREDICTING}"),
    "glove": (f"glove {_COUNTING}", f"glove train.batch_size=65536 {_COUNTING}"),
}
CASES = [*OURS, "open"]
GENSIM: dict[str, tuple[str, dict[str, Any]]] = {
    "skipgram": ("Word2Vec", {"sg": 1}),
    "cbow": ("Word2Vec", {"sg": 0, "alpha": 0.05}),
    "hierarchical": ("Word2Vec", {"sg": 1, "hs": 1, "negative": 0}),
    "fasttext": ("FastText", {"sg": 1, "alpha": 0.05}),
}
HEADER = ["Case", "Program", "Seconds", "Time / ours", "Peak MB", "Training words/s", "Accuracy"]

_JAXPT = [sys.executable, "-m", "jaxpt"]
_GENSIM_TRAIN = """
import json, sys, time, gensim.models
name, settings, corpus, out = sys.argv[1:]
model = getattr(gensim.models, name)(**json.loads(settings))
model.build_vocab(corpus_file=corpus)
started = time.perf_counter()
model.train(corpus_file=corpus, total_words=model.corpus_total_words, epochs=model.epochs)
print(time.perf_counter() - started)
model.save(out)
"""
_GENSIM_EXPORT = """
import sys, gensim.utils
gensim.utils.SaveLoad.load(sys.argv[1]).wv.save_word2vec_format(sys.argv[2], binary=True)
"""
_OPEN = {
    "jaxpt": "import sys, jaxpt; jaxpt.load(sys.argv[1])",
    "gensim": "import sys, gensim; gensim.models.KeyedVectors.load_word2vec_format(sys.argv[1])",
}


@dataclasses.dataclass
class Outcome:
    steps: list[Measured]
    words_per_second: float | None = None
    vectors: Path | None = None


Job = Callable[[Path], Outcome]  # it works in an empty folder


def write_lines(source: str, path: Path, repeat: int) -> int:
    """Writes a corpus as plain lines, which every peer reads whole. Returns its number of words."""
    total, words = 0, list[str]()
    with path.open("w", encoding="utf-8") as file:
        for _ in range(repeat):
            for text in Corpus(source).texts():
                words += text.split()
                whole = len(words) - len(words) % WORDS_PER_LINE
                for start in range(0, whole, WORDS_PER_LINE):
                    print(" ".join(words[start : start + WORDS_PER_LINE]), file=file)
                total, words = total + whole, words[whole:]
        if words:
            print(" ".join(words), file=file)
    return total + len(words)


def training_speed(metrics: Path) -> float | None:
    """Words per second over a run's log intervals, apart from the first and the last.

    The first holds the compiling. The last has a head start, as a line waits for the next steps.
    """
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    lines = [line for line in lines if "tokens_per_second" in line][:-1]
    if len(lines) < 2:
        return None
    steps = np.diff([line["step"] for line in lines]).tolist()
    return statistics.harmonic_mean([line["tokens_per_second"] for line in lines[1:]], steps)


@dataclasses.dataclass
class Benchmark:
    args: argparse.Namespace
    scratch: Path

    @functools.cached_property
    def corpus(self) -> tuple[Path, int]:
        path = self.scratch / "corpus.txt"
        return path, write_lines(self.args.corpus, path, self.args.repeat)

    @functools.cached_property
    def vector_file(self) -> Path:
        """Random vectors with five decimals, like the published GloVe files."""
        shape, path = (self.args.open_words, OPEN_DIM), self.scratch / "vectors.txt"
        vectors = np.random.default_rng(0).standard_normal(shape, np.float32).round(5)
        export(WordVectors([f"word{row}" for row in range(shape[0])], vectors), "word2vec", path)
        return path

    def jobs(self, case: str) -> Iterator[tuple[str, Job]]:
        """Ours, and then each peer that is wanted and installed."""
        train = case != "open"
        yield "jaxpt", functools.partial(self.ours, case) if train else self.opener("jaxpt")
        if self.args.no_peers or self.args.repeat > 1:
            return
        peers: list[tuple[str, Job, object, str]] = []
        if case == "glove":
            peers.append(("Stanford GloVe", self.stanford, self.args.glove, "give --glove"))
        else:
            job = functools.partial(self.gensim, case) if train else self.opener("gensim")
            peers.append(("gensim", job, importlib.util.find_spec("gensim"), "install gensim"))
        if case == "fasttext":
            peers.append(("fasttext", self.fasttext, shutil.which("fasttext"), "put it on PATH"))
        for name, peer, found, remedy in peers:
            if found:
                yield name, peer
            else:
                warn(f"{case} runs without {name}: {remedy}.")

    def ours(self, case: str, folder: Path) -> Outcome:
        preset, *keys = OURS[case][self.args.large_batch].split()
        # A repeated corpus keeps its vocabulary, so that memory shows the corpus's share alone.
        keys += [f"model.dim={DIM}", f"data.min_count={MIN_COUNT * self.args.repeat}"]
        keys += [f"data.train={self.corpus[0]}", "data.words=whitespace", "data.lowercase=false"]
        if self.args.large_batch:  # training is then over sooner than a checkpoint is written
            keys.append("checkpoint.every_steps=1000000000")
        run, cache = folder / "run", str(folder / "cache")
        done = measure(
            [*_JAXPT, "train", preset, "--workdir", run, *keys, *self.args.set],
            env={"JAXPT_CACHE_DIR": cache},
        )
        return Outcome([done], training_speed(run / "metrics.jsonl"), run)

    def gensim(self, case: str, folder: Path) -> Outcome:
        (corpus, words), (name, particular) = self.corpus, GENSIM[case]
        settings = {
            "vector_size": DIM,
            "window": WINDOW,
            "negative": NEGATIVES,
            "sample": SUBSAMPLE,
        }
        epochs = self.args.peer_epochs or EPOCHS
        settings |= {"epochs": epochs, "min_count": MIN_COUNT, "workers": cores()}
        saved, vectors = folder / "model", folder / "vectors.bin"
        arguments = [name, json.dumps(settings | particular), corpus, saved]
        done = measure([sys.executable, "-c", _GENSIM_TRAIN, *arguments])
        measure([sys.executable, "-c", _GENSIM_EXPORT, saved, vectors])
        return Outcome([done], words * epochs / float(done.stdout), vectors)

    def fasttext(self, folder: Path) -> Outcome:
        options = (
            f"-dim {DIM} -ws {WINDOW} -neg {NEGATIVES} -t {SUBSAMPLE} -minCount {MIN_COUNT} "
            f"-epoch {self.args.peer_epochs or EPOCHS} -thread {cores()} -output model"
        )
        command = ["fasttext", "skipgram", "-input", self.corpus[0], *options.split()]
        done = measure(command, cwd=folder)
        per_thread = re.findall(r"words/sec/thread: *(\d+)", done.stderr)[-1]
        return Outcome([done], float(per_thread) * cores(), folder / "model.vec")

    def stanford(self, folder: Path) -> Outcome:
        (path, words), build = self.corpus, shlex.quote(f"{self.args.glove.resolve()}/")
        corpus, passes = shlex.quote(str(path)), self.args.peer_epochs or GLOVE_PASSES
        commands = [
            f"vocab_count -min-count {MIN_COUNT} < {corpus} > words",
            f"cooccur -vocab-file words -window-size {GLOVE_WINDOW} < {corpus} > pairs",
            "shuffle < pairs > shuffled",
            f"glove -input-file shuffled -vocab-file words -vector-size {DIM} -x-max {X_MAX} "
            f"-iter {passes} -threads {cores()} -binary 0 -save-file vectors",
        ]
        steps = [measure(["sh", "-c", build + command], cwd=folder) for command in commands]
        return Outcome(steps, words * passes / steps[-1].seconds, folder / "vectors.txt")

    def opener(self, program: str) -> Job:
        return lambda _: Outcome(
            [measure([sys.executable, "-c", _OPEN[program], self.vector_file])]
        )

    def run(self, program: str, job: Job) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            outcome = job(Path(folder))
            if self.args.peer_epochs and program != "jaxpt" and outcome.words_per_second:
                return {"words_per_second": outcome.words_per_second}
            row = {
                "seconds": sum(step.seconds for step in outcome.steps),
                "peak_bytes": max(step.peak_bytes for step in outcome.steps),
                "words_per_second": outcome.words_per_second,
            }
            if outcome.vectors:  # in its own process, so that this one never holds the accelerator
                score = [*_JAXPT, "eval", outcome.vectors, "analogy", "--json"]
                result = json.loads(measure([*score, "--data", self.args.analogies]).stdout)
                row |= {"accuracy": result["metrics"]["accuracy"], "questions": result["examples"]}
        return row


def _cells(row: dict[str, Any], rows: list[dict[str, Any]]) -> list[str]:
    if "error" in row:
        return [row["case"], row["program"], "failed", "-", "-", "-", "-"]
    ours = next(other for other in rows if other["case"] == row["case"])
    seconds, peak = row.get("seconds"), row.get("peak_bytes")
    figures = [
        (seconds, ",.1f"),
        (seconds / ours["seconds"] if seconds and "seconds" in ours else None, ".2f"),
        (peak and peak / 1e6, ",.0f"),
        (row["words_per_second"], ",.0f"),
        (row.get("accuracy"), ".1%"),
    ]
    shown = ("-" if value is None else format(value, spec) for value, spec in figures)
    return [row["case"], row["program"], *shown]


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", default=CASES, help=f"default: {' '.join(CASES)}")
    add("--corpus", default="text8", help="a file or a data set's name (default: text8)")
    add("--analogies", default="google-analogies", help="the questions that score the vectors")
    add("--glove", type=Path, metavar="DIR", help="the folder of Stanford's GloVe binaries")
    add("--large-batch", action="store_true", help="use our settings for an accelerator")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a config key for ours")
    add("--repeat", type=int, default=1, metavar="N", help="ours alone, on N copies of the corpus")
    add("--no-peers", action="store_true", help="run ours alone")
    add("--peer-epochs", type=int, metavar="N", help="fewer passes for the peers, to save time")
    add("--open-words", type=int, default=400_000, metavar="N", help="rows in the `open` case")
    add("--out", metavar="FILE", help="where to keep the JSON, rewritten after each job")
    args = parser.parse_args(arguments)
    try:
        for case in args.cases:
            require_choice("CASE", case, CASES)
        if set(args.cases) & set(OURS):
            Corpus(args.corpus)
            locate(args.analogies)
        if args.glove and not os.access(args.glove / "cooccur", os.X_OK):
            raise UserError(f"{args.glove} has no `cooccur`. Give GloVe's build folder.")
    except UserError as error:
        parser.error(str(error))
    return args


def main(arguments: list[str] | None = None) -> int:
    args = _parse(arguments)
    rows: list[dict[str, Any]] = []
    report = {"machine": platform.platform(), "cores": cores(), "rows": rows}
    report |= {key: vars(args)[key] for key in ("corpus", "repeat", "large_batch", "set")}
    report["peer_epochs"] = args.peer_epochs
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(args, Path(scratch))
        for case in args.cases:
            for program, job in benchmark.jobs(case):
                rows.append({"case": case, "program": program})
                try:
                    rows[-1] |= benchmark.run(program, job)
                except Failed as error:  # the other jobs' hours are still worth having
                    rows[-1]["error"] = str(error)
                    warn(str(error))
                notice(markdown_row(_cells(rows[-1], rows)))
                if args.out:
                    write_json(args.out, report)
    print(markdown_table(HEADER, [_cells(row, rows) for row in rows]), end="\n\n")
    print(json.dumps(report))
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
