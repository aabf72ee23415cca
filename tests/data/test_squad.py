import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxpt.data.squad import read_squad
from jaxpt.utils.errors import UserError

CONTEXT = "Bo met Bo's aunt."
QA = {"id": "q", "question": "Whose?", "answers": [{"text": "Bo", "answer_start": 7}]}
FLAT = {**QA, "context": CONTEXT, "answers": {"text": ["Bo"], "answer_start": [7]}}


def nested(*qas):
    return json.dumps({"data": [{"paragraphs": [{"context": CONTEXT, "qas": qas}]}]}, indent=1)


@pytest.fixture
def read(tmp_path):
    def read(text, name="qa.json", **options):
        (tmp_path / name).write_text(text)
        return list(read_squad(tmp_path / name, **options))

    return read


@pytest.mark.parametrize(
    "text", [nested(QA, QA), json.dumps([FLAT, FLAT]), f"{json.dumps(FLAT)}\n\n" * 2]
)
def test_layouts_agree(read, text):
    found = [(q.id, q.text, q.passage, q.answers, q.answer_span()) for q in read(text)]
    assert found == [("q", "Whose?", CONTEXT, ("Bo",), (7, 9))] * 2


@pytest.mark.parametrize(
    ("start", "span"), [(8, (7, 9)), (7.0, (7, 9)), ("6", (7, 9)), (None, (0, 2))]
)
def test_an_offset_that_drifted_finds_the_nearest_occurrence(read, start, span):
    [question] = read(nested({**QA, "answers": [{"text": "Bo", "answer_start": start}]}))
    assert question.answer_span() == span


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            nested(QA, {"id": "q", "question": "?"}),
            r"paragraphs\[0\].qas\[1\] \(id q\).*no answers",
        ),
        (nested({**QA, "answers": []}), "No question of .* has an answer"),
        (nested({**QA, "question": " "}), "question is missing"),
        (nested({**QA, "answers": [{"text": "Cy"}]}), "'Cy' is not in the context"),
        (f"{json.dumps(FLAT)}\n{json.dumps(QA)}", r"qa.json, line 2 \(id q\): context is missing"),
        (f"{json.dumps(FLAT)}\n{{,", "qa.json, line 2 is not JSON"),
        ('{"data": 3}', "not an object"),
        ('{"data": []}', "no questions"),
    ],
)
def test_a_fault_names_its_place(read, text, message):
    with pytest.raises(UserError, match=message):
        [question.answer_span() for question in read(text)]


def test_questions_to_answer_need_no_answers_or_ids(read):
    questions = read(nested({"question": "Who?"}, {"question": "Why?"}), answered=False)
    assert [(question.id, question.text) for question in questions] == [(0, "Who?"), (1, "Why?")]


@pytest.mark.parametrize(
    "fields",
    [
        {"answers": []},
        {"answers": {"text": [], "answer_start": []}},
        {"answers": [{"text": "", "answer_start": -1}]},
        {"is_impossible": True, "plausible_answers": QA["answers"]},
        {"is_impossible": True, "answers": QA["answers"]},
    ],
)
def test_an_unanswerable_question_has_no_answers(read, fields):
    text = nested(QA, {"question": "Why?", **fields})
    assert [(q.answers, q.is_squad2) for q in read(text)] == [(("Bo",), False), ((), True)]
    assert read(text, answered=False)[1].is_squad2


def test_tables_agree_with_json(read, tmp_path):
    rows = [FLAT, {**FLAT, "answers": {"text": [], "answer_start": []}}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "qa.parquet")
    printed = "{'text': array(['Bo'], dtype=object), 'answer_start': array([7], dtype=int32)}"
    start = f"Whose?,{CONTEXT}"
    for found in (
        read_squad(tmp_path / "qa.parquet"),
        read(f'question,context,answers\n{start},"{printed}"\n{start},[]\n', "qa.csv"),
        read(
            f"Question,Context,Answer,Answer start,is_impossible\n{start},Bo,7,\n{start},,,TRUE\n",
            "qa.csv",
        ),
    ):
        assert [(q.answers, q.answer_span()) for q in found] == [(("Bo",), (7, 9)), ((), (0, 0))]


def test_a_row_to_answer_may_be_empty(read):
    rows = [{"question": "", "context": "a"}, {"question": "b", "context": None}, {}]
    found = read("\n".join(map(json.dumps, rows)), answered=False)
    assert [(q.text, q.passage) for q in found] == [("", "a"), ("b", ""), ("", "")]
    assert len(read("question,context\na,b\n,\nc,\n", "qa.csv", answered=False)) == 3
    with pytest.raises(UserError, match="question is missing"):
        read('{"text": "a"}', answered=False)
