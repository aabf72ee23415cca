"""Every method on the same text, within the same budget, and on the same tasks.

jaxpt table history data.train=my-texts/ task.train=mine.csv task.test=test.csv
jaxpt table history methods=my_method.py --trust-code
"""

import dataclasses
import pathlib
import shlex
import typing
from typing import Any, Literal, NamedTuple

import jaxpt
from jaxpt import Cell, Run, Table
from jaxpt.data.seen import Seen
from jaxpt.presets import split_commas, validated
from jaxpt.registry import method_class
from jaxpt.studies.scales import Scale, on_a_tpu
from jaxpt.tasks.splits import Sources
from jaxpt.utils.errors import UserError, require_choice

_BUDGETS = {"smoke": 1e10, "small": 2e13, "paper": 1e19}  # FLOPs of one pre-training run
COST = {
    "smoke": "ten minutes on two cores",
    "small": "about 90 minutes on two cores, and 5 GB of disk",
    "paper": f"{on_a_tpu(3 * 10 * _BUDGETS['paper'] + 2e19)}; LSTMs reach far less of it",
}

_CORPUS = "wikipedia-sentences"
_Columns = dict[str, tuple[str, int | None]]  # a metric, and the examples at `small`
_ANALOGIES: _Columns = {"analogies": ("analogy/accuracy", None)}
_BITS: _Columns = {"bits per byte": ("wikitext-2/bits_per_byte", 1000)}
_BLIMP: _Columns = {"BLiMP": ("blimp/accuracy", 3350)}
_COSTS = {"parameters": "parameters", "tokens": "tokens", "FLOPs": "flops", "seconds": "seconds"}
_HEADS = {"classify": "head.kind=deep", "tag": "head.kind=bilstm_crf"}
# The searched learning rates of a fine-tuned encoder, and of a head on a frozen one.
_RATES = {
    "small": ("5e-4,2e-3,8e-3", "2e-3,8e-3,3e-2"),
    "paper": ("2e-5,6e-5,2e-4", "5e-4,2e-3,8e-3"),
}
_VECTORS = "GloVe"  # the row that CoVe, ELMo and Flair are stacked on, as in their papers


class _Method(NamedTuple):
    presets: tuple[str, str, str]
    use: Literal["frozen", "stacked", "fine-tuned", "by its recipe"]
    own_scores: _Columns  # the further columns that apply
    settings: str = ""  # every row keeps case
    when_small: str = ""
    small_rates: str = ""  # to search, in place of `_RATES`
    small_cache_gb: float = 0  # for frozen features; those of all rows would take 4 GB


def _vectors(*presets: str, when_small: str = "") -> _Method:
    sizes = presets[0], presets[-1], presets[-1]
    return _Method(sizes, "frozen", _ANALOGIES, "data.lowercase=false", when_small)


def _transformer(
    name: str, paper: str, settings: str, when_small: str, own_scores: _Columns = _BITS | _BLIMP
) -> _Method:
    presets = f"{name}:tiny", f"{name}:tiny", f"{name}:{paper}"
    when_small += " tokenizer.vocab_size=2048"
    return _Method(presets, "fine-tuned", own_scores, settings, when_small)


def _modern(objective: str, own_scores: _Columns = _BITS | _BLIMP) -> _Method:
    longer = "model.heads=2 scaling.learning_rate=0.01 scaling.head_learning_rate=0.01"
    method = _transformer("modern", "124m", f"objective.kind={objective}", longer, own_scores)
    return method._replace(small_rates="2e-3,8e-3,3e-2")  # Muon leaves it larger weights


_WHOLE_SENTENCES = "model.context=128 train.batch_size=8"
_NARROW_ELMO = (  # `elmo:small` would take 500 steps
    "model.dim=64 model.cells=128 model.filters=((1,16),(2,32),(3,48),(4,64)) "
    "train.batch_size=32 optimizer.learning_rate=6e-3"
)
_METHODS = {
    "CBOW": _vectors("word2vec:cbow"),
    "Skip-gram": _vectors("word2vec:skipgram"),
    "GloVe": _vectors("glove"),
    "fastText": _vectors("fasttext:tiny", "fasttext", when_small="model.buckets=100000"),
    "CoVe": _Method(("cove:tiny", "cove:tiny", "cove:paper"), "stacked", {}),
    "ELMo": _Method(
        ("elmo:tiny", "elmo:small", "elmo:original"), "stacked", _BLIMP, when_small=_NARROW_ELMO
    ),
    "Flair": _Method(
        ("flair:tiny", "flair:small", "flair:paper"), "stacked", _BITS | _BLIMP, small_cache_gb=0.25
    ),
    "GPT": _transformer("gpt", "paper", "tokenizer.kind=bytes", _WHOLE_SENTENCES),
    "BERT": _transformer(
        "bert", "base", "tokenizer.lowercase=false", "data.final_share=0.1", _BLIMP
    )._replace(small_rates="1e-4,2.5e-4,5e-4"),  # at 2e-3 it collapses, trained or not
    "GPT-2": _transformer("gpt2", "124m", "", _WHOLE_SENTENCES),
    "GPT-3": _transformer("gpt3", "125m", "", _WHOLE_SENTENCES),
    "modern, causal": _modern("causal"),
    "modern, masked": _modern("masked", _BLIMP),
    "modern, hybrid": _modern("hybrid"),
}


class _Task(NamedTuple):
    kind: str
    preset: str
    metric: str
    settings: str = ""
    data: str | None = None
    examples: int = 10**9  # of its training set, where the last table needs them


# GLUE is scored on its development sets, so the search holds out training rows.
_TASKS = {
    "SST-2": _Task("classify", "glue:sst2", "accuracy", "data.valid=none", examples=67_349),
    "NER": _Task("tag", "conll2003", "f1"),
    "MRPC": _Task("classify", "glue:mrpc", "accuracy", "data.valid=none"),
    "chunking": _Task("tag", "conll2000", "f1"),
}


class _Encoder(NamedTuple):
    method: _Method
    init: Run | list[Run]
    settings: str = ""
    is_frozen: bool = True


def get_tables(
    scale: str,
    data_train: str | None = None,
    task_train: str | None = None,
    task_test: str | None = None,
    task_kind: str = "classify",
    methods: str = "",
) -> list[Table]:
    at = Scale(scale, data_train)
    tasks = dict(list(_TASKS.items())[: at.pick(2, 2, 4)])
    if task_train or task_test:
        tasks = _own_task(task_kind, task_train, task_test)
    rows = _METHODS | {
        pathlib.Path(c).name.removesuffix(".py"): _custom(c)
        for c in split_commas(methods.strip("[]"))
    }
    runs = {name: _pretrained(at, method) for name, method in rows.items()}
    first, probed = next(iter(tasks.items()))

    scores: dict[str, dict[str, Cell]] = {}
    costs: dict[str, dict[str, Cell]] = {}
    for name, method in rows.items():
        run, row = runs[name], scores.setdefault(name, {})
        trained, control = _encoders(method, run, runs[_VECTORS])
        for column, task in tasks.items():
            row[column] = _score(at, task, trained, search=True)
            row[f"{column}, control"] = _score(at, task, control, search=True)
        row[f"{first}, frozen probe"] = _score(at, probed, _Encoder(method, run))
        costs[name] = {column: Cell(run, f"cost/{cost}") for column, cost in _COSTS.items()}
        for column, (metric, examples) in method.own_scores.items():
            limit = at.pick(67, examples, None) if examples else None  # BLiMP has 67 paradigms
            costs[name][column] = Cell(run, metric, options={"limit": limit})

    most = min(probed.examples, at.pick(24, 5000, 10**9))
    counts = [count for count in at.pick([8], [100, 1000], [100, 1000]) if count < most]
    probes = {"Random vectors": _random_vectors(runs[_VECTORS])}
    probes |= {name: _Encoder(rows[name], run) for name, run in runs.items()}
    labels = {
        name: {f"{n:,}": _score(at, probed, probe, labels=n) for n in counts}
        | {"all": _score(at, probed, probe)}
        for name, probe in probes.items()
    }
    return [
        Table(
            "Every method as its paper uses it, beside the same with random weights",
            scores,
            note="Word vectors are frozen, and CoVe, ELMo and Flair are frozen and stacked on the "
            "GloVe row, which their controls keep. Transformers are fine-tuned. Each of those "
            "cells has the best of three learning rates on validation rows. The probe is each "
            "model alone, frozen under one head.",
        ),
        Table(
            "Pre-training, and the scores that need no head",
            costs,
            note=f"Each method has at most {_BUDGETS[scale]:.0e} FLOPs over {at.corpus(_CORPUS)}, "
            "and at most its preset's epochs, or five. Tokens are a method's own: words, pieces or "
            "characters. Parameters include its working tables. Bits per byte are on WikiText-2.",
        ),
        Table(
            f"{first} under the frozen probe, by the number of labels",
            labels,
            against=[*counts, most],
            axis="labels",
        ),
    ]


def _random_vectors(vectors: Run) -> _Encoder:
    return _Encoder(_METHODS[_VECTORS], vectors, "encoder.pretrained=false")


def _encoders(method: _Method, run: Run, vectors: Run) -> tuple[_Encoder, _Encoder]:
    """A method as its paper uses it, and its control."""
    if method.use == "frozen":  # all have one vocabulary and one size, so they share a control
        return _Encoder(method, run), _random_vectors(vectors)
    if method.use == "stacked":  # encoder.pretrained=false would also draw the vectors anew
        settings = f"{run.settings} train.steps=1 optimizer.learning_rate=0"
        untrained = dataclasses.replace(run, settings=settings, search="", flops=None)
        beneath = [] if run.init else [vectors]
        return _Encoder(method, [*beneath, run]), _Encoder(method, [*beneath, untrained])
    trained = _Encoder(method, run, is_frozen=False)
    return trained, trained._replace(settings="encoder.pretrained=false")


def _score(
    at: Scale, task: _Task, encoder: _Encoder, search: bool = False, labels: int | None = None
) -> Cell:
    """An encoder that is not frozen here follows its own recipe."""
    settings = [task.settings, encoder.settings]
    small = f"head.dim=128 encoder.cache_gb={encoder.method.small_cache_gb}"
    settings.append(at.pick("", small, ""))
    settings += ["head.spelling=false"] * (task.kind == "tag")
    settings += ["encoder.frozen=true", _HEADS[task.kind]] * encoder.is_frozen
    settings += [f"data.train_examples={labels}"] if labels else [at.pick("", "train.epochs=4", "")]
    rates = ""
    if search and at.name in _RATES:
        own = at.pick("", encoder.method.small_rates, "")
        rates = f"optimizer.learning_rate={own or _RATES[at.name][encoder.is_frozen]}"
        settings.append(f"checkpoint.best_metric=valid/{task.metric} checkpoint.best_mode=max")
    keys: dict[str, Any] = {"seeds": at.pick(1, 1, 3), "search": rates}
    run = at.task(task.preset, encoder.init, " ".join(settings), **keys)
    return Cell(run, f"{task.preset}/{task.metric}", options={"data": task.data})


def _pretrained(at: Scale, method: _Method) -> Run:
    config = jaxpt.load_config(at.pick(*method.presets))
    keys: dict[str, Any] = {"flops": _BUDGETS[at.name]}
    if at.is_paper and (rate := config.optimizer.learning_rate):  # a schedule may set its own
        keys["search"] = f"optimizer.learning_rate={rate / 3:.3g},{rate:.3g},{rate * 3:.3g}"
    has_epochs = config.train.epochs or method.use == "frozen"  # vectors choose by the corpus
    passes = "" if has_epochs else "train.epochs=5"
    small = f"{passes} {method.when_small} checkpoint.keep=1"
    settings = f"{method.settings} {at.pick('', small, passes)}"
    if "search" in keys and not validated(config).has_validation():
        settings += " data.valid=wikitext-2:valid"
    if "target" in config.data:
        vectors = _pretrained(at, _METHODS[_VECTORS])
        run = at.translator(method.presets, settings, init=vectors, **keys)
        return dataclasses.replace(
            run, note="Trained on parallel text, over the GloVe row's vectors."
        )
    return dataclasses.replace(at.pretrained(method.presets, settings, on=_CORPUS, **keys), note="")


def _custom(config: str) -> _Method:
    """It gets every further column, less those that its `publish` rules out by its return type.

    Where a column does not apply after all, the cell is empty and its note says so.
    """
    publish = method_class(jaxpt.load_config(config).method).publish
    try:
        kind = typing.get_type_hints(publish).get("return", jaxpt.Model)
    except NameError:  # a name that is imported only for type checkers
        kind = jaxpt.Model
    if kind is jaxpt.Model and not publish.__module__.startswith("jaxpt."):
        return _Method((config,) * 3, "by its recipe", _ANALOGIES | _BITS | _BLIMP)
    bases = [b for one in typing.get_args(kind) or [kind] for b in getattr(one, "__mro__", ())]
    own = _ANALOGIES if jaxpt.WordVectors in bases else {}
    own = own | _BITS | _BLIMP if jaxpt.LanguageModel in bases else own
    return _Method((config,) * 3, "by its recipe", own)


def _own_task(kind: str, train: str | None, test: str | None) -> dict[str, _Task]:
    require_choice("task.kind", kind, _HEADS)
    if not (train and test):
        raise UserError("A task of your own needs both task.train=FILE and task.test=FILE.")
    task: Any = method_class(kind)
    config = task.config_class.of(jaxpt.load_config(kind)).replace({"data.train": train})
    sources = Sources(task, config)
    metric = task.main_metric(task.describe(config, sources.train.records)[1])
    settings = shlex.quote(f"data.train={train}")
    examples = len(sources.split(config.seed, Seen()).training)
    column = f"{pathlib.Path(train).name}: {metric}"
    return {column: _Task(kind, kind, metric, settings, test, examples)}
