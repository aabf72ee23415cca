import contextlib
import io
import json
import tarfile

import pytest

from jaxpt import base_config
from jaxpt.data.catalogue import CATALOGUE, find
from jaxpt.data.labelled import (
    as_number,
    read_columns,
    read_labelled,
    read_questions,
    read_texts,
    read_unlabelled,
)
from jaxpt.tasks.classify import layouts_of
from jaxpt.utils.errors import UserError

LAYOUTS = layouts_of(base_config("classify"))


@pytest.fixture
def file(tmp_path):
    def write(name, *lines):
        lines = (line if isinstance(line, str) else json.dumps(line) for line in lines)
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
        return str(tmp_path / name)

    return write


def contents(records):
    return [tuple(record[1:]) for record in records]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["label,text_pair,text", " a , b , c "], [(("c", "b"), "a")]),
        ([{"text": 12, "label": True}], [(("12",), "true")]),
        (["gj04\t0\t*\tHe go, she too."], [(("He go, she too.",), "0")]),
        (["index\tquestion\tsentence\tlabel", "0\tq\ts\tentailment"], [(("q", "s"), "entailment")]),
        (["(3 (2 -LRB-) (4 (2 Good) (2 film)))"], [(("( Good film",), "3")]),
        (["text,label", "a,-1", "b,1"], [(("a",), "-1"), (("b",), "1")]),
        ([{"text": "a", "label": ["x", 2]}], [(("a",), ("x", "2"))]),
        (
            ["__label__x a, b", "", "c __label__x __label__y"],
            [(("a, b",), "x"), (("c",), ("x", "y"))],
        ),
        (["text,label", "a,-", "b,+"], [(("a",), "-"), (("b",), "+")]),
    ],
)
def test_layouts_are_recognised(file, lines, expected):
    assert contents(read_labelled(file("data", *lines), LAYOUTS)) == expected


def test_pairs_without_an_agreed_label_are_counted_and_still_predicted(file, capsys):
    pairs = [{"sentence1": "a", "sentence2": "b", "gold_label": x} for x in ("-", "neutral")]
    path = file("snli.jsonl", *pairs)
    assert contents(read_labelled(path, LAYOUTS)) == [(("a", "b"), "neutral")]
    assert "left out 1 " in capsys.readouterr().err
    assert len(read_unlabelled(path, LAYOUTS)) == 2


def test_a_named_column_is_never_replaced_by_a_usual_one(file):
    config = base_config("classify")
    config.data.text_field = "revew"
    with pytest.raises(UserError, match=r"no column 'revew'.*data\.text_field"):
        read_labelled(file("a.csv", "text,review,label", "a,b,c"), layouts_of(config))


def test_plain_text_has_an_example_on_each_line(file):
    lines = ['"Well, well', "text", "a;b;c;d"]
    assert [one.texts[0] for one in read_unlabelled(file("a.txt", *lines), LAYOUTS)] == lines
    with pytest.raises(UserError, match="line 1: there is no column 'text'"):
        read_unlabelled(file("a.csv", "review,stars", "a,1"), LAYOUTS)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["text,label", "a,1", "b, "], "line 3: the label is empty"),
        (['{"text": "a", "label": 1}', '{"text": "b", "label": NaN}'], "line 2: the label is"),
        ([{"text": "a", "label": {"x": "y"}}], "line 1: the label has several parts"),
        (["__label__x a", "b"], "line 2 has no __label__"),
        (["text,label", "a,-1", "b,-1.0"], "has no labels.*jaxpt predict"),
        (["index\tsentence", "0\ta"], "no column 'label'.*jaxpt predict"),
        (["text,label"], "has no examples"),
        (["(3 (2 a) (2 b))", "(3 (2 a)"], "line 2 is not a tree"),
    ],
)
def test_a_fault_is_named(file, lines, message):
    with pytest.raises(UserError, match=message):
        read_labelled(file("data", *lines), LAYOUTS)


@pytest.mark.parametrize(
    ("labels", "last", "is_example"),
    [
        ([4.5, 1.5, 3], "Total,9", False),
        ([4.5, 1.5, 2], "Average:,2.7", False),
        ([0, 1, 1], ",2", False),
        ("aab", "Grand Total,3", False),
        ("aab", "Total,", False),
        (range(10), "Összesen,45", False),
        ([0, 1, 0], "total,1", True),
        ("aab", "Total,b", True),
        ([1, 2], "c,3", True),
    ],
)
def test_a_row_of_totals_is_no_example(file, capsys, labels, last, is_example):
    path = file("a.csv", "text,label", *(f"x,{label}" for label in labels), last)
    assert len(read_labelled(path, LAYOUTS)) == len(labels) + is_example
    assert ("row of totals" in capsys.readouterr().err) != is_example


@pytest.mark.parametrize(
    ("name", "lines", "expected"),
    [
        ("a.txt", ["a", "", "  ", "b"], ["a", "", "", "b"]),
        ("a.txt", ["Text, call or write", "a, b", "c"], None),
        ("a.txt", ["Sentence", "a"], None),
        ("a.txt", ["Question; answer", "a"], None),
        ("a.txt", ["id,text", "1,a"], ["a"]),
        ("a.txt", ["text", '"say ""a"""', "b, c"], ['say "a"', "b, c"]),
        ("a.txt", ["text, label", "a, 1"], ["a"]),
        ("a.txt", ["__label__x a", "", "b"], ["a", "", "b"]),
        ("a.csv", ["text", "a", '""', "", "text", "b"], ["a", "", "", "text", "b"]),
        ("a.csv", ["id,text", "1,", ",", '3,"a', 'b"'], ["", "", "a\nb"]),
        ("a.jsonl", [{"text": None}, {"text": "a"}], ["", "a"]),
    ],
)
def test_every_row_is_predicted(file, name, lines, expected):
    found = read_unlabelled(path := file(name, *lines), LAYOUTS)
    assert [one.texts[0] for one in found] == (expected or lines)
    has_header = len(found) < len(lines) or name != "a.txt"
    assert list(read_texts(path)) == (expected if has_header else lines)
    assert len(list(read_columns(path, ["text"]))) == len(found)


def test_numbers():
    texts = ["2,5", "-1e2", "0,125", "1,234", "nan", "1e999", "1_0"]
    assert list(map(as_number, texts)) == [2.5, -100, 0.125, None, None, None, None]


def test_a_tfds_set_gives_its_classes_by_name(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    class JaxptMoods(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            mood = tfds.features.ClassLabel(names=["sad", "glad"])
            features = tfds.features.FeaturesDict({"post": tfds.features.Text(), "mood": mood})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, manager):
            return {"train": self._generate_examples([1, 0]), "test": self._generate_examples([-1])}

        def _generate_examples(self, moods):
            return ((n, {"post": f"é{n}", "mood": mood}) for n, mood in enumerate(moods))

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    found = read_labelled("tfds:jaxpt_moods", LAYOUTS)
    assert contents(found) == [(("é0",), "glad"), (("é1",), "sad")]
    with pytest.raises(UserError, match="has no labels"):
        read_labelled("tfds:jaxpt_moods:test", LAYOUTS)
    assert contents(read_unlabelled("tfds:jaxpt_moods:test", LAYOUTS)) == [(("é0",), "")]


def test_an_answer_is_an_index_a_letter_or_a_choice(file):
    labels = [1, "1", "C", "two"]
    lines = [{"context": "c", "choices": ["one", "two", "three"], "label": x} for x in labels]
    assert [one.answer for one in read_questions(file("q.jsonl", *lines))] == [1, 1, 2, 1]


def test_choices_may_be_a_list_in_a_cell(file):
    path = file("q.csv", "context,choices,label", """c,"['a, b', ""it's""]",1""")
    assert contents(read_questions(path)) == [("c", "", ("a, b", "it's"), 1)]
    with pytest.raises(UserError, match="line 2: the label 1 is both a choice and"):
        read_questions(file("q.csv", "context,choices,label", "c,[1 5],1"))


def test_story_cloze_counts_its_endings_from_one(file):
    sentences = ",".join(f"InputSentence{n}" for n in range(1, 5))
    header = f"{sentences},RandomFifthSentenceQuiz1,RandomFifthSentenceQuiz2,AnswerRightEnding"
    found = read_questions(file("s.csv", header, "a,b,c,d,e,f,2"))
    assert contents(found) == [("a b c d", "", ("e", "f"), 1)]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"choices": ["a", "b"], "label": 2}, "the label 2 is none of the 2 choices"),
        ({"choices": ["a", "b"], "label": -1}, "the label -1 is none.*jaxpt predict"),
        ({"choices": ["a", None], "label": 0}, "one of the choices is null. Fill it in"),
        ({"choices": "a, b", "label": 0}, "the choices must be a list"),
        ({"choices": ["a", "b"]}, "there is no column 'label'"),
    ],
)
def test_a_bad_question_is_named(file, record, message):
    with pytest.raises(UserError, match=f"line 1: {message}"):
        read_questions(file("q.jsonl", {"context": "c", **record}))


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Replaces the network with the content of each address that holds a given word."""
    monkeypatch.setenv("JAXPT_DATA_DIR", str(tmp_path))
    served = {}

    def fetched(download):
        content = next(content for word, content in served.items() if word in download.url)
        return contextlib.nullcontext(io.BytesIO(content))

    monkeypatch.setattr("jaxpt.data.catalogue._fetched", fetched)
    return served.update


def test_mrpc_is_split_by_the_list_of_development_pairs(serve):
    corpus = (
        "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\r\n1\t7\t8\ta\tb\r\n0\t7\t9\tc\td\r\n"
    )
    serve(paraphrase_train=corpus.encode(), dev_ids=b"7\t9\r\n")
    assert contents(read_labelled("mrpc:train", [])) == [(("a", "b"), "1")]
    assert contents(read_labelled("mrpc:valid", [])) == [(("c", "d"), "0")]


def test_race_is_gathered_from_a_file_per_article(serve):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name in ("test/high/1", "test/middle/2", "dev/high/3"):
            article = {
                "article": name,
                "questions": ["q"],
                "options": [["B", "A"]],
                "answers": ["B"],
            }
            member = tarfile.TarInfo(f"RACE/{name}.txt")
            member.size = len(content := json.dumps(article).encode())
            archive.addfile(member, io.BytesIO(content))
    serve(RACE=buffer.getvalue())
    assert contents(read_questions("race:test-high")) == [("test/high/1", "q", ("B", "A"), 1)]


@pytest.mark.full
@pytest.mark.parametrize(
    "source",
    [
        *(f"{name}:valid" for name in ("cola", "sst2", "mrpc", "stsb", "mnli", "qnli", "rte")),
        *("wnli:train", "stsb:train", "sst5:train", "snli:test", "storycloze:test"),
        "race:test-high",
    ],
)
def test_real_files_have_the_published_number_of_examples(real_data, source):
    name, split = source.split(":")
    file = CATALOGUE[name].splits[split]
    assert find(CATALOGUE[name], file)
    is_choice = name in ("storycloze", "race")
    assert len(read_questions(source) if is_choice else read_labelled(source, [])) == file.examples


def test_each_label_may_have_a_column(file):
    lines = ["id,text,toxic,threat", "7,a,0,0", "8,b,1,1", "9,c,0,1", "10,d,1,0"]
    with pytest.raises(UserError, match=r"each of toxic, threat is a label.*multi_label=true"):
        read_labelled(path := file("a.csv", *lines), LAYOUTS)
    found = read_labelled(path, LAYOUTS, may_be_empty=True)
    assert [one.label for one in found] == [(), ("toxic", "threat"), "threat", "toxic"]
    assert [one.texts for one in found] == [(text,) for text in "abcd"]
    with pytest.raises(UserError, match="line 6: toxic is '-1'"):
        read_labelled(file("b.csv", *lines, "11,e,-1,0"), LAYOUTS, may_be_empty=True)


def test_a_list_in_a_cell_may_have_jsons_escapes(file):
    path = file("q.csv", "context,choices,label", r'c,"[""a\/b"", ""\ud83d\ude00""]",0')
    assert read_questions(path)[0].choices == ("a/b", "😀")
