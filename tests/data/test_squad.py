import json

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
    def read(text, **options):
        (tmp_path / "qa.json").write_text(text)
        return read_squad(tmp_path / "qa.json", **options)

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
        (nested(QA, {**QA, "answers": []}), r"paragraphs\[0\].qas\[1\] \(id q\).*no answers"),
        (nested({**QA, "question": " "}), "question is missing"),
        (nested({**QA, "answers": [{"text": "Cy"}]}), "'Cy' is not in the context"),
        (f"{json.dumps(FLAT)}\n{json.dumps(QA)}", r"qa.json, line 2 \(id q\): context is missing"),
        (f"{json.dumps(FLAT)}\n{{,", "qa.json, line 2, column 2: not valid JSON"),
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
