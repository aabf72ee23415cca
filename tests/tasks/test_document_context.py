import itertools
import json

import jax
import numpy as np
import pytest

import jaxpt
from jaxpt.data.conll import in_documents, read_tagged
from jaxpt.formats.export import export
from jaxpt.tasks.batches import collate
from tests import encoders, runs
from tests.tasks.building import built

CONTEXT = "data.document_context=true"


def write_documents(path, documents, marker="-DOCSTART- O\n\n"):
    """A document is sentences of `word/tag`s."""
    texts = ("".join(f"{one}\n\n".replace(" ", "\n") for one in own) for own in documents)
    path.write_text("".join(marker + text.replace("/", " ") for text in texts))
    return path


@pytest.fixture
def data(tmp_path):
    first = ["mr/O ada/I-PER", "bo/I-PER in/O cy/I-LOC", "mr/O di/I-PER"]
    long = " ".join(["in/O cy/I-LOC"] * 4)
    return write_documents(tmp_path / "a.txt", [first, ["mr/O bo/I-PER"], ["di/I-PER", long]])


def documents_in(path):
    return [sentence.document for sentence in in_documents(read_tagged(path), path)]


def test_each_way_of_marking_documents_is_read(data, tmp_path):
    assert documents_in(data) == [1, 1, 1, 2, 3, 3]
    (table := tmp_path / "a.csv").write_bytes(
        b'word,tag\r\nmr,O\r\n\r\n"-DOCSTART-",O\r\nada,B-PER\r\n\r\nbo,B-PER\r\n'
    )
    assert documents_in(table) == [0, 1, 1]
    word = "1\tada\t_\tPROPN\t_\t_\t0\troot\t_\t_\n\n"
    (conllu := tmp_path / "a.conllu").write_text(f"# newdoc id = a\n{word}{word}# newdoc\n{word}")
    assert documents_in(conllu) == [1, 1, 2]


def test_a_row_holds_whole_sentences_of_one_document(data):
    keys = f"data.train={data}", CONTEXT, "encoder.max_length=6", "data.valid_share=0"
    task, _ = built("tag", [encoders.vectors()], *keys, with_network=False)
    examples = list(task.encode(list(task.read(task.config, str(data)))))
    assert [int(one.targets["owned"].sum()) for one in examples] == [5, 2, 2, 1, 4, 4]
    # In IOB1, only the end of the sentence parts these two names.
    states = [task.chain.states[index] for index in examples[0].targets["tags"]]
    assert states == ["O", "S-PER", "S-PER", "O", "S-LOC"]


@pytest.mark.parametrize(("given", "rows"), [("null", 2), (5, 5)])
def test_a_batch_is_two_documents_unless_it_is_set(data, given, rows):
    keys = f"data.train={data}", CONTEXT, "data.valid_share=0", f"train.batch_size={given}"
    task, _ = built("tag", [encoders.vectors()], *keys, with_network=False)
    assert task.config.train.batch_size == rows


def test_training_data_without_documents_is_refused(tmp_path):
    data = write_documents(tmp_path / "a.txt", [["mr/O ada/I-PER"]], marker="")
    with pytest.raises(jaxpt.UserError, match=r"a.txt does not say where its documents start"):
        built("tag", [encoders.vectors()], f"data.train={data}", CONTEXT)


def test_documents_are_held_out_whole_though_repeated_sentences_chain_them(tmp_path):
    documents = [[f"w{d}/O x/I-PER", f"w{d}/O", f"on{d}/O", f"on{d + 1}/O"] for d in range(40)]
    keys = f"data.train={write_documents(tmp_path / 'a.txt', documents)}", CONTEXT
    task, _ = built("tag", [encoders.vectors()], *keys, with_network=False)
    training, held_out = ({row // 4 for row in rows} for rows in task.split[:2])
    assert held_out
    assert held_out.isdisjoint(training)
    records = list(task.read(task.config, task.config.data.train))
    trained, scored = ({records[row].words for row in rows} for rows in task.split[:2])
    assert trained.isdisjoint(scored)
    assert trained | scored == {one.words for one in records}


@pytest.mark.full
@pytest.mark.parametrize("members", [[encoders.bert], [encoders.vectors, encoders.gpt]])
@pytest.mark.parametrize("name", ["tag", "classify"])
def test_heads_read_the_last_four_layers(data, tmp_path, name, members):
    (texts := tmp_path / "a.csv").write_text("text,label\nmr ada,0\nin cy,1\n")
    keys = "encoder.frozen=true", "encoder.mix=last_four", "data.valid_share=0"
    source, members = data if name == "tag" else texts, [make() for make in members]
    task, network = built(name, members, f"data.train={source}", *keys)
    examples = list(task.encode(list(task.read(task.config, str(source)))))[:1]
    jax.eval_shape(lambda: network(task.encoder_method, collate(examples, 1, 1, 16), None))
    methods = [member.as_encoder()[0] for member in members]
    expected = sum(one.state_dim * min(one.layer_count, 4) for one in methods)
    assert network.head.read.kernel.shape[0] == expected + 96 * (name == "tag")


@pytest.mark.full
def test_a_tag_that_only_an_earlier_sentence_decides_is_learned(tmp_path):
    kinds = [("mr", "I-PER"), ("in", "I-LOC")]
    documents = [
        [f"{clue}/O {name}/{tag}", f"{name}/{tag}"]
        for (clue, tag), name in itertools.product(kinds, encoders.NAMES)
    ]
    data = write_documents(tmp_path / "a.txt", documents)
    model = runs.train(
        "tag",
        tmp_path / "run",
        f"init={encoders.write_vectors(tmp_path / 'vectors.txt')}",
        *(f"data.train={data}", CONTEXT, "data.valid_share=0", "train.steps=200"),
        *("head.kind=bilstm", "head.dim=32", "optimizer.learning_rate=0.01"),
    )
    result = jaxpt.evaluate(model, "tag", data=data)
    assert (result["metrics"]["f1"], result["examples"]) == (1, 2 * len(documents))
    assert result["protocol"]["documents"] == len(documents)
    predicted = [one["prediction"][-1] for one in model.predict_file(data)]
    assert predicted == np.repeat(["I-PER", "I-LOC"], len(documents)).tolist()
    for clue, tag in kinds:
        assert model.tag([[clue, "ada"], [], ["ada"]], one_document=True) == [["O", tag], [], [tag]]

    # Without documents, no sentence is another's context.
    plain = write_documents(tmp_path / "plain.txt", documents, marker="")
    result = jaxpt.evaluate(model, "tag", data=plain)
    assert (result["metrics"]["f1"] <= 0.75, result["protocol"]["documents"]) == (True, None)


@pytest.mark.full
def test_an_exported_tagger_still_reads_documents(data, tmp_path):
    task, network = built("tag", [encoders.bert()], f"data.train={data}", CONTEXT)
    export(model := task.publish(network), "hf", folder := tmp_path / "hf")
    ours, again = (jaxpt.evaluate(one, "tag", data=data) for one in (model, jaxpt.load(folder)))
    assert again["protocol"]["documents"] == 3
    assert again["metrics"] == pytest.approx(ours["metrics"], abs=1e-5)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"document_context": "no"}))
    with pytest.raises(jaxpt.UserError, match="true or false for document_context"):
        jaxpt.load(folder)


def test_a_sample_takes_whole_documents_and_grows_by_more(tmp_path):
    documents = [[f"w{d}/O x{s}/I-PER" for s in range(4)] for d in range(40)]
    keys = f"data.train={write_documents(tmp_path / 'a.txt', documents)}", CONTEXT

    def sample(size):
        own = f"data.train_examples={size}"
        task, _ = built("tag", [encoders.vectors()], *keys, own, with_network=False)
        return set(task.split.training.tolist())

    few, more = sample(10), sample(20)
    assert few < more != set(range(20))
    assert sorted(row % 4 for row in few) == [0, 0, 0, 1, 1, 1, 2, 2, 3, 3]
    assert [len({row // 4 for row in rows}) for rows in (few, more)] == [3, 5]


def test_a_run_is_planned_by_the_rows_that_its_tokens_fill(tmp_path):
    data = write_documents(tmp_path / "a.txt", [["mr/O ada/I-PER"] * 36])
    keys = "encoder.max_length=6", "data.valid_share=0", "train.batch_size=1", "train.epochs=1"
    task, _ = built(
        "tag", [encoders.bert()], f"data.train={data}", CONTEXT, *keys, with_network=False
    )
    assert 3 * task.config.checkpoint.every_steps == task.dataset().steps_for(1) > 12


@pytest.mark.parametrize("kind", ["bilstm", "bilstm_crf"])
def test_layers_that_the_head_does_not_have_are_noticed(data, capsys, kind):
    keys = f"data.train={data}", f"head.kind={kind}", "head.layers=3"
    built("tag", [encoders.vectors()], *keys, with_network=False)
    assert ("head.layers has no effect" in capsys.readouterr().err) == (kind != "bilstm")
