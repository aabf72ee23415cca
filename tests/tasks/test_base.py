"""What all tasks share. Most tests build a task and do not train it."""

import json
import string

import jax
import numpy as np
import pytest

import jaxpt
from jaxpt.config import plain
from jaxpt.data.conll import read_tagged
from jaxpt.data.squad import read_squad
from jaxpt.formats.export import export
from jaxpt.method import Context, Pretrained
from jaxpt.methods.embeddings import WordEmbeddings
from jaxpt.presets import checked
from jaxpt.registry import method_class
from jaxpt.sharding import AbstractModel, weights_of
from jaxpt.storage.migrations import migrate_config
from jaxpt.training.step import GradientStep
from tests import encoders
from tests.tasks.building import built, write_pairs


@pytest.fixture(scope="module")
def gpt():
    return encoders.gpt()


@pytest.fixture
def scores(tmp_path):
    return f"data.train={write_pairs(tmp_path / 'scores.jsonl', labels=(0.5, 2))}"


def test_a_stack_reports_the_mix_of_each_member_that_has_layers(gpt, scores):
    task, model = built("classify", [encoders.vectors(), gpt], scores)
    reported = task.publish(model).layer_weights()
    assert list(reported) == [f"mix/encoder1/{name}" for name in ("0", "1", "2", "gamma")]
    assert sum(list(reported.values())[:3]) == pytest.approx(1)
    task, model = built("classify", [encoders.vectors(), gpt], scores, "encoder.mix=top")
    assert list(task.publish(model).layer_weights()) == ["mix/encoder1/gamma"]


def test_a_run_from_before_these_keys_has_the_weights_and_the_loss_that_it_had(gpt, scores):
    task, _ = built("classify", [encoders.vectors(), gpt], scores, "encoder.frozen=false")
    stored = plain(task.config)
    for key in ("auxiliary_weight", "both_orders", "mix", "layer_norm", "gamma", "cache_gb"):
        del stored["encoder"][key]
    del stored["data"]["train_examples"]
    config = task.config_class.of(migrate_config(stored, version=1))
    older = type(task)(*task.resolve(config, Pretrained((encoders.vectors(), gpt))))
    mixes = [name for name in AbstractModel(older.build).names() if "mix" in name]
    assert mixes == ["encoder.mix.0.logits", "encoder.mix.1.logits", "mix.logits"]
    assert older.scalars() == {}
    assert older.dataset().batch(0, range(4))["real"].shape == (4, 1)


def test_the_encoders_loss_is_weighted_at_run_time_and_absent_without_a_weight(gpt, scores):
    task, model = built("classify", [gpt], scores, "encoder.auxiliary_weight=0.25")
    assert task.scalars() == {"encoder.auxiliary_weight": 0.25}
    batch = task.dataset().batch(0, range(4))

    def weights(model, scalars):
        return {n: t.weight for n, t in task.loss(model, batch, Context(None, scalars)).items()}

    assert sorted(jax.jit(weights)(model, {"encoder.auxiliary_weight": 3.0}).values()) == [1, 3]
    assert list(jax.eval_shape(weights, model, {})) == ["score"]


def test_a_weight_that_could_have_no_effect_is_refused(gpt, scores):
    with pytest.raises(jaxpt.UserError, match="frozen"):
        built("classify", [gpt], scores, "encoder.auxiliary_weight=1", "encoder.frozen=true")
    task, model = built("classify", [encoders.bert()], scores, "encoder.auxiliary_weight=1")
    batch = task.dataset().batch(0, range(4))
    with pytest.raises(jaxpt.UserError, match="no loss of its own"):
        jax.eval_shape(lambda model: task.loss(model, batch, Context(None, task.scalars())), model)


def test_gpt_reads_similarity_in_both_orders_and_other_pairs_in_one(gpt, scores, tmp_path):
    task, model = built("classify", [gpt], scores)
    pairs = [("ada saw", "bo"), ("bo", "ada saw"), ("ada saw", "cy")]
    one, swapped, other = (r["prediction"] for r in task.publish(model).predict(pairs))
    assert one == pytest.approx(swapped, abs=1e-5)
    assert one != pytest.approx(other, abs=1e-5)
    classes = f"data.train={write_pairs(tmp_path / 'classes.jsonl')}"
    assert not built("classify", [gpt], classes)[0].config.encoder.both_orders
    assert not built("classify", [encoders.bert()], scores)[0].config.encoder.both_orders


def test_without_pretraining_frozen_word_vectors_are_drawn(scores):
    vectors = encoders.vectors()
    task, model = built("classify", [vectors], scores, "encoder.pretrained=false")
    assert task.config.encoder.frozen
    assert task.first_weights(Pretrained((vectors,))) == {}
    assert weights_of(model)["encoder.vectors"].shape == vectors.vectors.shape


@pytest.mark.parametrize(
    ("members", "keys", "head", "own"),
    [
        ("bert", [], None, ["bert"]),
        ("bert", ["head.kind=deep"], 2e-3, ["bert"]),
        ("gpt vectors", [], 2e-3, [6.25e-5, 2e-3]),
        ("vectors gpt", ["encoder.learning_rates=0,1e-5"], 2e-3, [0, 1e-5]),
        ("vectors gpt", ["optimizer.learning_rate=3e-5"], 3e-5, [3e-5, 3e-5]),
        ("frozen", [], 2e-3, [1e-4]),
        ("frozen", ["encoder.pretrained=false"], 2e-3, [2e-3]),
    ],
)
def test_each_part_is_fine_tuned_at_its_own_rate(
    gpt, scores, monkeypatch, members, keys, head, own
):
    if members == "frozen":  # by its recipe, as ELMo or a custom encoder is
        monkeypatch.setattr(type(gpt.method), "task_recipe", lambda *_: {"encoder.frozen": True})
    models = [getattr(encoders, m)() if m in ("bert", "vectors") else gpt for m in members.split()]
    keys = [*keys, "encoder.frozen=false", "optimizer.name=sgd", "optimizer.clip_norm=1e9"]
    task, _ = built("classify", models, scores, *keys, with_network=False)
    if own == ["bert"]:
        own = [models[0].method.task_recipe("classify")["optimizer.learning_rate"]]
    ones = dict.fromkeys(AbstractModel(task.build).names(), np.float32(1))
    step = GradientStep(task, task)
    optimizer = step._optimizer(task.config.optimizer.learning_rate, step.scalars)
    for name, update in optimizer.update(ones, optimizer.init(ones), ones)[0].items():
        parts = name.split(".")
        member = int(parts[2]) if parts[1] == "members" else 0
        is_pretrained = parts[0] == "encoder" and parts[1] != "mix"
        assert -update == pytest.approx(own[member] if is_pretrained else head or own[0]), name


@pytest.mark.full
@pytest.mark.parametrize("preset", ["glue:mnli", "glue:stsb", "race", "squad", "conll2003"])
def test_the_largest_step_needs_no_data(preset, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPT_DATA_DIR", str(tmp_path))
    monkeypatch.setattr("jaxpt.data.catalogue.locate", None)
    config = checked(jaxpt.load_config(preset, ["precision=float32", "init=vectors"]))
    kind, encoder = method_class(config.method), WordEmbeddings(["a", "b"], np.eye(2, 8))
    config, assets = kind.resolve(config, Pretrained((encoder,), dry_run=True))
    task = kind(config, assets)
    batch = task.stand_in_batch()
    assert len(batch["real"]) == config.train.batch_size
    assert any(config.encoder.max_length in array.shape for array in batch["inputs"].values())
    assert GradientStep(task, task).flops(AbstractModel(task.build).abstract(), batch) > 0


LONG = "mr ada saw bo and then cy went in di and ed"  # it fits BERT's 16 positions, but not 8


def exported(name, data, folder):
    task, network = built(name, [encoders.bert()], f"data.train={data}", "encoder.max_length=8")
    export(model := task.publish(network), "hf", folder)
    return model


def test_a_head_that_is_more_than_its_matrix_is_not_exported(scores, tmp_path):
    task, network = built("classify", [encoders.bert()], scores)
    stock = type(network.head)
    halved = {"__call__": lambda *arguments: stock.__call__(*arguments) / 2}
    network.head.__class__ = type("Halved", (stock,), halved)
    with pytest.raises(jaxpt.UserError, match="no class for this model's head"):
        export(task.publish(network), "hf", tmp_path / "hf")


def test_a_classifier_keeps_its_labels_and_its_length(tmp_path):
    data = write_pairs(tmp_path / "train.jsonl", ("sad", "glad"))
    model = exported("classify", data, folder := tmp_path / "hf")
    config = json.loads((folder / "config.json").read_text())
    assert config["architectures"] == ["BertForSequenceClassification"]
    assert config["id2label"] == {"0": "glad", "1": "sad"}
    assert json.loads((folder / "tokenizer_config.json").read_text())["model_max_length"] == 8

    again, pairs = jaxpt.load(folder), [("ada", "who"), (LONG, "who")]
    assert (again.labels, again.task.config.encoder.max_length) == (["glad", "sad"], 8)
    for ours, theirs in zip(model.predict(pairs), again.predict(pairs), strict=True):
        assert theirs["prediction"] == ours["prediction"]
        assert theirs["probabilities"] == pytest.approx(ours["probabilities"], abs=1e-6)


@pytest.mark.full
def test_a_tagger_keeps_its_tags_and_its_windows(tmp_path):
    story = encoders.story(np.random.default_rng(0), 12)
    model = exported("tag", encoders.write_tagged(tmp_path / "train.txt", [story]), tmp_path / "hf")
    again = jaxpt.load(tmp_path / "hf")
    assert again.task.facts["labels"] == ["B-LOC", "B-PER", "I-LOC", "I-PER", "O"]
    data = str(tmp_path / "train.txt")
    ours, theirs = (jaxpt.evaluate(one, "tag", data=data)["metrics"] for one in (model, again))
    assert theirs == pytest.approx(ours, abs=1e-6)
    words = [word for word, _ in story]
    assert again.tag([words]) == model.tag([words])


def saved(folder, kind, **settings):
    import torch
    import transformers

    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *encoders.NAMES, *letters]
    tokenizer = transformers.BertTokenizer(vocab={piece: i for i, piece in enumerate(pieces)})
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(pieces), intermediate_size=16, initializer_range=0.1, **sizes, **settings
    )
    torch.manual_seed(0)
    model = getattr(transformers, kind)(config).eval().requires_grad_(False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


@pytest.mark.full
def test_a_tagger_reads_each_words_first_piece(tmp_path):
    labels = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
    theirs, tokenizer = saved(tmp_path, "BertForTokenClassification", id2label=labels)
    words = [word for word, _ in encoders.story(np.random.default_rng(0), 6)]
    inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
    best = theirs(**inputs).logits[0].argmax(-1).tolist()
    expected = [labels[best[inputs.word_to_tokens(index).start]] for index in range(len(words))]
    assert len(set(expected)) > 1
    assert jaxpt.load(tmp_path).tag([words]) == [expected]


@pytest.mark.full
def test_an_answerer_picks_the_best_span_of_the_passage(tmp_path):
    theirs, tokenizer = saved(tmp_path, "BertForQuestionAnswering")
    data, expected = encoders.write_questions(tmp_path / "questions.json", 4), []
    for question in read_squad(data):
        inputs = tokenizer(question.text, question.passage, return_tensors="pt")
        outputs = theirs(**inputs)
        passage = [index for index, text in enumerate(inputs.sequence_ids()) if text == 1]
        _, first, last = max(
            (outputs.start_logits[0, i] + outputs.end_logits[0, j], i, j)
            for i in passage
            for j in passage
            if i <= j < i + 30
        )
        start, stop = inputs.token_to_chars(first).start, inputs.token_to_chars(last).end
        expected.append(question.passage[start:stop])
    assert [one["prediction"] for one in jaxpt.load(tmp_path).predict_file(data)] == expected


@pytest.mark.full
def test_an_imported_answerer_abstains_where_questions_may_have_no_answer(tmp_path):
    theirs, tokenizer = saved(tmp_path, "BertForQuestionAnswering")
    first = encoders.write_questions(tmp_path / "questions.json", 4)
    expected = []
    for question in read_squad(first):
        inputs = tokenizer(question.text, question.passage, return_tensors="pt")
        outputs = theirs(**inputs)
        sums = outputs.start_logits[0, :, None] + outputs.end_logits[0]
        passage = [index for index, text in enumerate(inputs.sequence_ids()) if text == 1]
        best = max(sums[i, j] for i in passage for j in passage if i <= j < i + 30)
        expected.append(float(sums[0, 0] - best))
    (second := tmp_path / "second.json").write_text(first.read_text().replace("1.1", "v2.0"))
    model = jaxpt.load(tmp_path)
    found = [one["no_answer_score"] for one in model.predict_file(second)]
    assert found == pytest.approx(expected, abs=1e-4)
    assert jaxpt.evaluate(model, "span", data=second)["protocol"]["no_answer_threshold"] == 0
    assert jaxpt.evaluate(model, "span", data=first)["protocol"]["no_answer_threshold"] is None

    threshold = float(np.median(expected))
    theirs.config.null_score_diff_threshold = threshold
    theirs.config.save_pretrained(tmp_path)
    model = jaxpt.load(tmp_path)
    abstains = [not one["prediction"] for one in model.predict_file(first)]
    assert abstains == [score > threshold for score in expected]
    assert model.linear_head().no_answer_threshold == threshold


@pytest.mark.full
def test_a_published_tagger_scores_well_on_conll2003(real_data):
    # It writes IOB2, and the file IOB1.
    data = real_data / "conll2003" / "eng.testa.gz"
    result = jaxpt.evaluate(jaxpt.load("dslim/bert-base-NER"), "conll2003", data=data, limit=64)
    assert result["protocol"]["partial"] == f"64 of {len(list(read_tagged(data))):,} examples"
    assert result["metrics"]["f1"] > 0.85
    assert result["metrics"]["accuracy"] > 0.97


def test_a_model_sees_a_changed_weight_and_saves_it(scores, tmp_path):
    task, network = built("classify", [encoders.vectors()], scores, "head.kind=linear")
    model, pairs = task.as_model(network, {"loss": 1.0}), [("ada", "who")]
    assert (model.module, model.config, model.metrics) == (network, task.config, {"loss": 1.0})
    [before] = model.predict(pairs)
    network.head.output.bias[...] += 1
    [after] = model.predict(pairs)
    assert after["prediction"] - before["prediction"] == pytest.approx(0.75, abs=1e-4)  # one std
    model.save(tmp_path / "saved")
    assert jaxpt.load(tmp_path / "saved").predict(pairs) == [after]


def test_a_task_passes_on_its_encoders_files_and_none_of_its_own(gpt, scores):
    task, network = built("classify", [gpt], scores)
    first, files = task.as_model(network), ["encoder.json", "tokenizer.json"]
    alone, _ = built("classify", [first], scores, with_network=False)
    assert sorted(alone.assets) == sorted([*files, "task.json"])
    stack, _ = built("classify", [first, gpt], scores, with_network=False)
    members = [f"{index}.{name}" for index in range(2) for name in files]
    assert sorted(stack.assets) == [*members, "encoder.json", "task.json"]
