import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpt.data import conll
from jaxpt.utils.errors import UserError
from tests.saved import workbook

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


def read_tagged(*arguments, **options):
    return list(conll.read_tagged(*arguments, **options))


def read_untagged(*arguments):
    return list(conll.read_untagged(*arguments))


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8", name="data.txt"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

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


TRIP = [(("Zoë", "saw", "Oslo"), ("B-PER", "O", "B-LOC")), (("It's", "7"), ("O", "O"))]
NAMES = ["O", "B-PER", "B-LOC"]


def a_word_a_line(template, opening="", closing="\n"):
    return "".join(
        opening
        + "".join(
            template.format(word=word, tag=tag, n=n + 1, zero=n, sentence=sentence) + "\n"
            for n, (word, tag) in enumerate(zip(words, tags, strict=True))
        )
        + closing
        for sentence, (words, tags) in enumerate(TRIP)
    )


@pytest.mark.parametrize(
    "text",
    [
        a_word_a_line("{n}\t{word}\t{tag}\t-\tann", "# sent_id = 1\n# text = a b\n"),
        a_word_a_line("{n}\t{word}\t{tag}\tO", "#\ta paper of 2005\t[2005-10-20]\t\n"),
        a_word_a_line("{n}\t{word}\t{tag}\tB-LOC"),
        a_word_a_line("{n} {word} NNP B-NP {tag}"),
        a_word_a_line("{zero}\t{word}\t{tag}"),
        a_word_a_line("{zero}\t{word}\t{tag}", closing=""),
        a_word_a_line("{n}\t{word}\t{tag}", closing=""),
        a_word_a_line("{sentence}\t{word}\t{tag}", closing=""),
        a_word_a_line("{sentence} {n} {word} {tag}"),
        a_word_a_line("{tag}\t{word}"),
        a_word_a_line("{word} {tag} _"),
        a_word_a_line("{word} _ _ {tag}", "# id 1f\tdomain=en\n"),
        "An export\n\nword\ttag\n" + a_word_a_line("{word}\t{tag}"),
        a_word_a_line("{word} {tag}", "word tag\n"),
        a_word_a_line(
            '{{"sentence_id": {sentence}, "word": "{word}", "tag": "{tag}"}}', closing=""
        ),
    ],
)
def test_words_and_tags_are_found_among_other_columns(file, text):
    assert content(read_tagged(file(text))) == TRIP
    assert [one.words for one in read_untagged(file(text), None, [])] == [w for w, _ in TRIP]


@pytest.mark.parametrize("header", ["Token Entity", "Wort Tag"])
def test_a_header_with_one_known_name_is_no_word(file, header):
    assert content(read_tagged(file(f"{header}\n" + a_word_a_line("{word} {tag}") * 2))) == TRIP * 2
    assert read_tagged(file("word O\n" + a_word_a_line("{word} {tag}") * 2))[0].words[0] == "word"


def test_a_blank_row_does_not_cut_a_sentence_with_an_id(file):
    path = file("sentence_id,word,tag\n1,a,O\n,,\n1,b,O\n2,c,O\n")
    assert [one.words for one in read_tagged(path)] == [("a", "b"), ("c",)]


@pytest.mark.parametrize(
    "text", [a_word_a_line("{n} {word} x y"), "doc1 0 a X Y\n" * 6 + "doc1 1 b X Y\n" * 6]
)
def test_unclear_columns_are_asked_for(file, text):
    with pytest.raises(UserError, match=r"Set data\.word_column and data\.tag_column"):
        read_tagged(file(text))
    assert len(read_tagged(file(text), 3, 4)[0].tags) > 1


@pytest.mark.parametrize(
    ("rest", "tag"), [("x y", "y"), ("{tag} y", "y"), ("{tag} O", "B-PER"), ("{tag} -", "B-PER")]
)
def test_with_a_word_column_the_tags_are_the_last_that_can_be_meant(file, rest, tag):
    assert read_tagged(file(a_word_a_line("{n} {word} " + rest)), 2)[0].tags[0] == tag


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def numbered(tags):
    return [NAMES.index(tag) for tag in tags]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", json_lines({"tokens": w, "ner_tags": t} for w, t in [*TRIP, ([], [])])),
        ("a.json", json.dumps([{"id": 1, "words": w, "slots": t} for w, t in TRIP], indent=1)),
        (
            "a.jsonl",
            json_lines(
                {"text": "x y", "tokens": w, "pos_tags": w, "ner_tags": numbered(t), "langs": w}
                for w, t in TRIP
            ),
        ),
        ("a.tsv", "text\tlabels\nZoë saw Oslo\tB-PER O B-LOC\nIt's 7\tO O\n"),
        ("a.csv", "tokens,tags\n['Zoë' 'saw' 'Oslo'],[1 0 2]\n\"[\"\"It's\"\" '7']\",[0 0]\n"),
        ("a.tsv", "tokens\ttags\n" + "".join(f"{list(w)}\t{list(t)}\n" for w, t in TRIP)),
        ("a.csv", a_word_a_line("{word},{tag}")),
    ],
)
def test_tables(file, name, text):
    path = file(text, name=name)
    assert content(read_tagged(path, tag_names=NAMES)) == TRIP


def test_a_parquet_file_names_its_own_tags(tmp_path):
    features = {"ner_tags": {"feature": {"names": NAMES, "_type": "ClassLabel"}, "_type": "List"}}
    table = pa.Table.from_pylist([{"tokens": w, "ner_tags": numbered(t)} for w, t in TRIP])
    pq.write_table(table, path := tmp_path / "a.parquet")
    assert read_tagged(path)[0].tags == ("1", "0", "2")
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), path)
    assert content(found := read_tagged(path, tag_names=["a", "b", "c"])) == TRIP
    assert found[1].place().endswith("a.parquet, row 2")


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ([0], r"line 2 has 2 word\(s\) and 1 tag"),
        ([0, None], r"line 2 has 2 word\(s\) and 1 tag"),
        ([0, -100], "line 2: the tag -100 has no name"),
    ],
)
def test_a_fault_in_a_list_names_its_row(file, tags, message):
    records = ({"tokens": ["a", "b"], "tags": own} for own in ([0, 1], tags, [0, 0]))
    with pytest.raises(UserError, match=message):
        read_tagged(file(json_lines(records)), tag_names=NAMES)


def test_rows_beyond_the_sample_are_read_alike(file):
    assert content(read_tagged(file(a_word_a_line("{n} {word} {tag}") * 500))) == TRIP * 500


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
        ("a VB\nb RB\n\nc VB\nd RB\n", [["a", "b"], ["c", "d"]]),
        ("a\tx\nb\ty\n\nc\tz\n", [["a", "b"], ["c"]]),
        ("a\nb\n.\n", [["a", "b", "."]]),
        ("北京\n很\n大\n\n好\n", [["北京", "很", "大"], ["好"]]),
        (
            "ring Ann\nsell IBM\n\nfind Oslo\n",
            [["ring", "Ann"], ["sell", "IBM"], [], ["find", "Oslo"]],
        ),
        ("stop\nhelp\n", [["stop"], ["help"]]),
        ("\nstop\n \nhelp\n", [[], ["stop"], [], ["help"]]),
        ("她在上海。\n好。\n\n走吧。\n", [[*"她在上海。"], [*"好。"], [], [*"走吧。"]]),
        ("7\tAnn left\n9\tBo came\n", [["7", "Ann", "left"], ["9", "Bo", "came"]]),
        ("# a b\n-DOCSTART- c d e\n", [["#", "a", "b"], ["-DOCSTART-", "c", "d", "e"]]),
        (CONLLU.replace("PRON", "_"), [["Vamos", "nos", "New York"]]),
        ("a b .\nc d .\n", [["a", "b", "."], ["c", "d", "."]]),
        ("a b.\nc d?\n\ne f.\n", [["a", "b", "."], ["c", "d", "?"], [], ["e", "f", "."]]),
        ("Mr. O'Neil (U.S.), 1,000.", [["Mr.", "O'Neil", "(", "U.S.", ")", ",", "1,000", "."]]),
    ],
)
def test_text_to_tag_is_columns_or_plain(file, text, sentences):
    found = read_untagged(file(text), None, ["DT", "NN", "."])
    assert [list(sentence.words) for sentence in found] == sentences


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'id,text\n1,"Ann, go"\n2,\n\n3,Bo\n'),
        ("a.csv", 'text\n"Ann, go"\n\nBo\n\n'),
        ("a.jsonl", '{"text": "Ann, go"}\n{"id": 2}\n{"text": "Bo"}\n'),
        ("a.jsonl", json_lines({"tokens": one} for one in (["Ann", ",", "go"], None, ["Bo"]))),
    ],
)
def test_every_row_of_a_table_is_a_sentence_to_tag(file, name, text):
    found = read_untagged(file(text, name=name), None, [])
    assert [one.words for one in found] == [("Ann", ",", "go"), (), ("Bo",)]


def test_a_table_to_tag_must_name_its_text(file):
    with pytest.raises(UserError, match="no column named text"):
        read_untagged(file("id,note\n1,Ann left\n2,Bo came\n", name="a.csv"), None, [])


def test_a_phrase_is_spaced_as_it_was_written(file):
    english, chinese = read_untagged(file("Ann met Lee, Jr  today\n她在上海。\n"), None, [])
    assert (english.phrase(2, 5), chinese.phrase(2, 4)) == ("Lee, Jr", "上海")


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


@pytest.mark.full
def test_what_hugging_face_and_spreadsheets_write(tmp_path):
    import datasets

    tags = datasets.List(datasets.ClassLabel(names=NAMES))
    features = datasets.Features(tokens=datasets.List(datasets.Value("string")), ner_tags=tags)
    trip = [*TRIP, (('"', "a,b") * 40, ("O",) * 80)]
    rows = datasets.Dataset.from_list([{"tokens": w, "ner_tags": t} for w, t in trip], features)
    rows.to_parquet(tmp_path / "a.parquet")
    assert content(read_tagged(tmp_path / "a.parquet")) == trip
    for name, write in (("a.jsonl", rows.to_json), ("a.csv", rows.to_csv)):
        write(tmp_path / name)
        assert content(read_tagged(tmp_path / name, tag_names=NAMES)) == trip
    cells = [line.split() for line in a_word_a_line("{word} {tag}").splitlines()]
    for header in ([], [["Word", "Tag"]]):
        (tmp_path / "a.xlsx").write_bytes(workbook({"data": header + cells}))
        assert content(read_tagged(tmp_path / "a.xlsx")) == TRIP


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "B-PER 0 3 Ann\nO 4 8 left\n\nO 9 11 It\nO 12 14 is\n"),
        ("a.csv", 'sentence,word_labels\nAnn left,"B-PER,O"\nIt is,"O, O"\n'),
        ("a.csv", "token,tag,sentence_no\nAnn,B-PER,7\nleft,O,7\nIt,O,8\nis,O,8\n"),
        (
            "a.jsonl",
            '{"tokens": [{"text": "Ann"}, {"text": "left"}], "tags": ["B-PER", "O"]}\n'
            '{"tokens": [{"text": "It"}, {"text": "is"}], "tags": ["O", "O"]}\n',
        ),
    ],
)
def test_what_other_tools_export(file, name, text):
    found = [(one.words, one.tags) for one in read_tagged(file(text, name=name))]
    assert found == [(("Ann", "left"), ("B-PER", "O")), (("It", "is"), ("O", "O"))]


def test_offsets_after_span_tags_are_not_taken_for_tags(file):
    with pytest.raises(UserError, match=r"unclear which .* holds the tags"):
        read_tagged(file("Ann B-PER 0 3\nleft O 4 8\n"))


def test_a_numbered_list_of_sentences_loses_no_word(file):
    lines = ["1 Ann left Paris", "2 Bob came home"]
    found = read_untagged(file("\n".join(lines)), None, ["O"])
    assert [" ".join(one.words) for one in found] == lines


def test_an_id_that_rows_share_is_their_sentences(tmp_path):
    rows = "".join(f"{n},{word},O\n" for n in ("a7", "b2") for word in ("we", "go", "home"))
    (tmp_path / "a.csv").write_text(f"id,word,tag\n{rows}")
    assert [one.words for one in read_tagged(tmp_path / "a.csv")] == [("we", "go", "home")] * 2
