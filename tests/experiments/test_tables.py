"""The built-in tables."""

import pytest

from jaxpt.data import catalogue
from jaxpt.presets import load_config, preset_names, validated
from jaxpt.studies.table import plan, table_files
from jaxpt.studies.table_study import TableStudy
from tests import runs
from tests.tables import cells_of

CUSTOM = f"methods=[{runs.ROOT}/examples/next_byte.py,{runs.ROOT}/examples/replaced_tokens.py]"


@pytest.fixture(autouse=True)
def no_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXPT_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "data"))


@pytest.mark.parametrize("name", table_files())
def test_the_paper_scale_passes_a_dry_run_that_writes_nothing(cli, name, tmp_path):
    status, output, error = cli("table", name, "--scale=paper", "--dry-run")
    assert status == 0, error
    assert "not stated" not in output
    assert " on disk" not in output
    assert output.startswith(("missing ", "Nothing is missing"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("preset", preset_names())
def test_every_presets_batch_divides_among_the_eight_chips_that_costs_are_quoted_for(preset):
    assert (load_config(preset).train.batch_size or 8) % 8 == 0


@pytest.mark.full
@pytest.mark.parametrize("name", table_files())
def test_the_small_scale_needs_no_corpus_that_must_be_prepared(name):
    named = [s.name.partition(":")[0] for s in TableStudy(name, "small").sources]
    assert not [n for n in named if catalogue.is_named(n) and catalogue.CATALOGUE[n].preparation]


@pytest.mark.full
@pytest.mark.parametrize("name", table_files())
def test_smoke_fills_every_cell_from_nothing_and_marks_it(cli, name, tmp_path):
    keys = [CUSTOM] * (name == "history")
    study = TableStudy(name, "smoke", settings=keys)
    assert {source.state for source in study.sources} == {"generated"}
    status, _, error = cli("table", name, "--scale=smoke", "--workers=0", "--trust-code", *keys)
    assert status == 0, error
    slots = [slot for sheet in study.record.sheets for slot in sheet.slots]
    cells = zip(slots, cells_of(tmp_path / "runs" / f"{name}-smoke"), strict=True)
    tried = [cell for slot, cell in cells if slot.scores]
    assert [c for c in tried if not (c["ours"] and c["notes"].startswith("No result"))] == []
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize(
    ("kind", "header", "line", "metric"),
    [
        ("classify", "text,label\n", "text {0},{1}\n", "accuracy"),
        ("classify", "text,label\n", "text {0},0.{0}\n", "spearman"),
        ("tag", "", "Ada{0} B-PER\nwent O\n\n", "f1"),
        ("tag", "", "Ada{0} NOUN\nwent VERB\n\n", "accuracy"),
    ],
)
def test_history_scores_a_users_task_by_the_metric_that_suits_it(
    tmp_path, kind, header, line, metric
):
    name = "my labels.csv" if header else "my labels.txt"
    (tmp_path / name).write_text(header + "".join(line.format(n, "ab"[n % 2]) for n in range(200)))
    keys = [f"task.train={name}", f"task.test={name}", f"task.kind={kind}"]
    scores, _, labels = plan("history", "small", keys).sheets
    column = f"{name}: {metric}"
    assert [slot.metric for slot in scores.slots if slot.column == column] == [metric] * 14
    assert labels.against == [100, 180]  # a tenth is held out


def test_history_gives_a_further_method_the_columns_that_apply_to_it():
    keys = [f"methods=[gpt2:tiny,glove:tiny,{runs.ROOT}/examples/next_byte.py]"]
    columns = {}
    for slot in plan("history", "small", keys).sheets[1].slots:
        columns.setdefault(slot.row, []).append(slot.column)
    assert columns["gpt2:tiny"] == columns["GPT-2"]
    assert columns["glove:tiny"] == columns["GloVe"]
    assert columns["next_byte"] == columns["CoVe"]


def searched(record, row, column):
    """The runs among which a cell of the history's first table chooses."""
    [slot] = (one for one in record.sheets[0].slots if (one.row, one.column) == (row, column))
    [choice] = record.jobs[slot.scores[0]].models
    return [record.jobs[run] for run in record.jobs[choice].models]


def config_of(job):
    return load_config(job.arguments[0], job.arguments[1:])


@pytest.mark.parametrize("scale", ["small", "paper"])
def test_a_control_in_the_history_differs_only_in_its_pre_training(scale):
    record = plan("history", scale)
    for row in dict.fromkeys(slot.row for slot in record.sheets[0].slots):
        ours, controls = searched(record, row, "NER"), searched(record, row, "NER, control")
        assert len({config_of(job).optimizer.learning_rate for job in ours}) == 3
        for job, control in zip(ours, controls, strict=True):
            if row not in ("CoVe", "ELMo", "Flair"):
                assert set(control.arguments) ^ set(job.arguments) == {"encoder.pretrained=false"}
                continue
            assert (control.arguments, control.models[:-1]) == (job.arguments, job.models[:-1])
            untrained = record.jobs[control.models[-1]]
            assert config_of(untrained).optimizer.learning_rate == 0
            [vectors] = [*job.models[:-1], *untrained.models]
            [first, *_] = record.jobs[vectors].models or [vectors]  # `paper` chooses among runs
            assert config_of(record.jobs[first]).method == "glove"


def test_the_history_chooses_no_learning_rate_on_the_set_that_it_scores():
    record = plan("history", "paper")
    for column in ("SST-2", "MRPC"):  # GLUE's test labels are secret
        assert {config_of(job).data.valid for job in searched(record, "BERT", column)} == {None}


def test_every_row_of_the_history_keeps_case():
    configs = [
        validated(config_of(job))
        for job in plan("history", "small").of_kind("runs").values()
        if not job.models
    ]
    assert len({config.method for config in configs}) == 8  # CoVe reads words as its GloVe does
    for config in configs:
        tokenizer = vars(getattr(config, "tokenizer", config.data))
        assert not vars(config.data).get("lowercase")
        assert not tokenizer.get("lowercase")
        assert tokenizer.get("kind") != "words"


@pytest.mark.parametrize("scale", ["small", "paper"])
def test_no_contextual_row_of_the_history_stops_at_its_presets_number_of_steps(scale):
    runs = [job for job in plan("history", scale).of_kind("runs").values() if job.flops]
    configs = [config_of(job) for job in runs]
    configs = [one for one in configs if one.method not in ("word2vec", "glove", "fasttext")]
    assert "modern" in {config.method for config in configs}
    assert all(config.train.epochs and not config.train.steps for config in configs)
