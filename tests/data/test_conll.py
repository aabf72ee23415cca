import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpt.data.conll import read_tagged, read_untagged
from jaxpt.utils.errors import UserError

CLEAN = "# SYM O\nZoë NNP B-PER\n\n10\u00a0000 CD O\n"
EXPECTED = [(("#", "Zoë"), ("O", "B-PER")), (("10\u00a0000",), ("O",))]
CONLLU = """\
# sent_id = 1
# text = Vámonos a New York
1-2 Vámonos _ _ _ _ _ _ _ _
1 Vamos ir VERB v _ 0 root _ _
2 nos yo PRON p _ 1 obj _ _
2.1 voy ir VERB v _ _ _ _ _
3 New~York New~York PROPN n _ 1 obl _ Gloss=a~city

""".replace(" ", "\t").replace("~", " ")


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "data.txt").write_bytes(text.encode(encoding))
        return tmp_path / "data.txt"

    return write


def content(sentences):
    return [(sentence.words, sentence.tags) for sentence in sentences]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN, "cp1252"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(" ", "\t"), "utf-16"),
        (CLEAN.replace(" ", "   ").replace("\n", " \t\n"), "utf-8"),
        (CLEAN.replace("Zoë ", "Zoë\t"), "utf-8"),
        ("\n\n" + CLEAN.replace("\n\n", "\n\n\n").rstrip(), "utf-8"),
        ("-DOCSTART- -X- O\n\n" + CLEAN, "utf-8"),
        ("# id = 1\n# a remark of some words\n" + CLEAN, "utf-8"),
        ("Word POS Tag\n" + CLEAN, "utf-8"),
        ("# Exported: today\nWord POS Tag\n" + CLEAN, "utf-8"),
        ("tag word\nO #\nB-PER Zoë\n\nO 10\u00a0000\n", "utf-8"),
        ("tag pos word\nO SYM #\nB-PER NNP Zoë\n\nO CD 10\u00a0000\n", "utf-8"),
        ("tokens pos_tags ner_tags\n" + CLEAN, "utf-8"),
        ("word label chunk\n" + CLEAN, "utf-8"),
        ("Sentence #,Word,ner tag\nS: 1,#,O\n,Zoë,B-PER\nS: 2,10\u00a0000,O\n", "utf-8"),
        ("Word,POS,Tag\n" + CLEAN.replace(" ", ",").replace("\n\n", "\n,,\n"), "utf-8-sig"),
        ("word;pos;tag\n" + CLEAN.replace(" ", ";"), "cp1252"),
        ("sentence_id,words,labels\n1,#,O\n1,Zoë,B-PER\n2,10\u00a0000,O\n", "utf-8"),
        ("id token label note\n1 # O x\n2 Zoë B-PER x\n\n1 10\u00a0000 O x\n", "utf-8"),
        ('"word"\t"tag"\n"#"\t"O"\n"Zoë"\t"B-PER"\n\n"10\u00a0000"\t"O"\n', "utf-8"),
    ],
)
def test_columns_as_people_save_them(file, text, encoding):
    assert content(read_tagged(file(text, encoding))) == EXPECTED


def test_quotation_marks_are_words_unless_a_spreadsheet_added_them(file):
    [sentence] = read_tagged(file('"\tO\n""""\tO\n"a"\tO\n""\tO\n'))
    assert sentence.words == ('"', '"', '"a"', '""')


WORD = st.text(st.sampled_from([*"#,;='-1é東\u00a0\u2028"]), min_size=1, max_size=3)
SENTENCE = st.lists(st.tuples(WORD, st.sampled_from(["O", "B-PER", ",", "#"])), min_size=1)


@given(sentences=st.lists(SENTENCE, min_size=1, max_size=3), gap=st.sampled_from(" \t"))
def test_any_words_and_tags_come_back(tmp_path_factory, sentences, gap):
    path = tmp_path_factory.getbasetemp() / "tagged.txt"
    blocks = ("".join(f"{word}{gap}{tag}\n" for word, tag in rows) for rows in sentences)
    path.write_text("\n".join(blocks))
    assert content(read_tagged(path)) == [tuple(zip(*rows, strict=True)) for rows in sentences]


def test_a_csv_may_hold_its_own_punctuation(file):
    path = file('word,tag\n",",O\n"""",O\nNew York,B-LOC\n')
    assert read_tagged(path)[0].words == read_untagged(path, None, [])[0].words
    assert content(read_tagged(path)) == [((",", '"', "New York"), ("O", "O", "B-LOC"))]


@pytest.mark.parametrize("column", [2, "2", -2])
def test_another_column(file, column):
    assert read_tagged(file(CLEAN), tag_column=column)[0].tags == ("SYM", "NNP")


def test_conllu_skips_ranges_and_empty_nodes(file):
    [sentence] = read_tagged(file(CONLLU))
    assert content([sentence]) == [(("Vamos", "nos", "New York"), ("VERB", "PRON", "PROPN"))]
    assert sentence.lines == (4, 5, 7)
    assert read_tagged(file(CONLLU), tag_column="XPOS")[0].tags == ("v", "p", "n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a O\nb\nc O\n", r"data.txt, line 2: 'b' has 1 column"),
        ("a\nb O\nc O\n", "line 1"),
        ("a\tO\nb\t\n", "line 2"),
        ("a O\n\nNew York B-LOC\nc O\n", "line 3.*tabs"),
        ("a\nb\n", "line 1.*no tag"),
        ("a,O\nb,O\n", "CSV needs a header"),
        ("word,tag\na,O\n,,O\nb,O\n", "line 3"),
        ("-DOCSTART- O\n\n", "no words"),
        (CONLLU.replace("\tobj", ""), "line 5.*has 9"),
        (CONLLU.replace("PRON", "_"), "line 5.*no UPOS"),
    ],
)
def test_a_fault_names_its_line(file, text, message):
    with pytest.raises(UserError, match=message):
        read_tagged(file(text))


@pytest.mark.parametrize("column", [0, 4, "upos"])
def test_a_missing_column_is_refused(file, column):
    with pytest.raises(UserError, match=r"data\.tag_column to a number from 1 to 3"):
        read_tagged(file(CLEAN), tag_column=column)


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ("a\nb\n\nc\n", [["a", "b"], ["c"]]),
        ("a O\nb B-LOC\n", [["a", "b"]]),
        ("a DT\nb NN\n", [["a", "b"]]),
        ("a X\nb Y\n\nc Z\n", [["a", "b"], ["c"]]),
        (CONLLU.replace("PRON", "_"), [["Vamos", "nos", "New York"]]),
        ("a b .\nc d .\n", [["a", "b", "."], ["c", "d", "."]]),
        ("a b.\nc d?\n\ne f.\n", [["a", "b", "."], ["c", "d", "?"], ["e", "f", "."]]),
        ("Mr. O'Neil (U.S.), 1,000.", [["Mr.", "O'Neil", "(", "U.S.", ")", ",", "1,000", "."]]),
    ],
)
def test_text_to_tag_is_columns_or_plain(file, text, sentences):
    found = read_untagged(file(text), None, ["DT", "NN", "."])
    assert [list(sentence.words) for sentence in found] == sentences


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "sentences", "words"),
    [("conll2003/eng.testb.gz", 3_453, 46_435), ("conll2000/train.txt.gz", 8_936, 211_727)],
)
def test_published_counts(real_data, name, sentences, words):
    found = read_tagged(real_data / name)
    assert (len(found), sum(len(sentence.words) for sentence in found)) == (sentences, words)


def test_prose_that_begins_as_a_header_does_is_plain_text(file):
    found = read_untagged(file("Words, labels, and more are here.\nAda went home.\n"), None, ["O"])
    assert [one.words[0] for one in found] == ["Words", "Ada"]
