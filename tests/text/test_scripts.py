import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpt.text.scripts import count_words, join_words, plain_words, split_sentences


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("It rains, again.\n", 3),
        ("The town is called 東京都 in the records of that year and of the next.", 15),
        ("明天下雨\n后天晴", 7),
        ("コーヒーを飲む", 7),
        ("ที่นี่", 2),  # marks stay with their letter
        ("내일 비가 옵니다", 3),
    ],
)
def test_word_counts(text, count):
    assert count_words(text) == count


@pytest.mark.parametrize(
    "sentences",
    [
        ["Mr. smith left.", '"Why?"', "Él no."],
        ["Он ушёл.", "Она тоже."],
        ["下雨了。", "他说：「走吧！」", "我们走了"],
        ["वह गया।", "वह आई।"],
    ],
)
def test_sentences_end_in_any_script(sentences):
    text = " ".join(sentences) if " " in sentences[0] else "".join(sentences)
    assert [one.strip() for one in split_sentences(text)] == sentences


@pytest.mark.parametrize(
    ("sentence", "words"),
    [
        ("Mr. O'Neil (U.S.), 1,000. ", "Mr. O'Neil ( U.S. ) , 1,000 ."),
        ("¿Vive en «Lima»?", "¿ Vive en « Lima » ?"),
        ("她在IBM工作，很忙。", "她 在 IBM 工 作 ， 很 忙 。"),
        ("她 在 北京 工作。", "她 在 北京 工作 。"),
        ("她在北京工作了三年 然后去了上海", "她 在 北 京 工 作 了 三 年 然 后 去 了 上 海"),
        ("서울에 갑니다.", "서울에 갑니다 ."),
        ("वह दिल्ली गया।", "वह दिल्ली गया ।"),
    ],
)
def test_plain_words(sentence, words):
    assert plain_words(sentence) == words.split()


@given(st.text(st.sampled_from([*'a北ท\u0e35.,()"«。 \t\u3000'])))
def test_no_character_of_a_sentence_is_lost(sentence):
    assert "".join(plain_words(sentence)) == "".join(sentence.split())


def test_only_spaced_scripts_are_joined_by_spaces():
    assert [join_words(one.split()) for one in ("New York", "北 京 IBM")] == ["New York", "北京IBM"]
