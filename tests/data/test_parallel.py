import csv
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpt.data.parallel import Languages, ParallelText
from jaxpt.utils.errors import UserError
from tests.saved import workbook

EN_DE = Languages("en", "de")
PAIRS = [('"Hi," he said.', "„Hallo“, sagte er."), ("", ""), ("A dog\u2028runs.", "Ein Hund.")]


def read(data, languages=EN_DE, split="train"):
    return list(ParallelText(data, languages, split))


@pytest.fixture
def prefix(tmp_path):
    english, german = ("\r\n".join(side) for side in zip(*PAIRS, strict=True))
    (tmp_path / "v1.0.en").write_bytes(english.encode("utf-8-sig"))
    (tmp_path / "v1.0.de.gz").write_bytes(gzip.compress(f"{german}\n".encode()))
    return tmp_path / "v1.0"


def test_a_prefix_gives_every_line_in_either_direction(prefix):
    assert read(prefix) == PAIRS
    assert read([prefix, prefix], Languages("de", "en")) == [pair[::-1] for pair in PAIRS] * 2


def test_a_users_files_come_before_a_set_that_tfds_holds(prefix, monkeypatch):
    monkeypatch.chdir(prefix.parent)
    for file in prefix.parent.glob("v1.0.*"):
        file.rename(file.name.replace("v1.0", "wmt14-de-en"))
    assert read("wmt14-de-en") == PAIRS


def test_blank_lines_may_end_one_file(prefix):
    with prefix.with_name("v1.0.en").open("a") as file:
        file.write("\n\n \n")
    assert read(prefix) == PAIRS


def test_files_of_different_lengths_are_refused_with_both_counts(prefix):
    prefix.with_name("v1.0.en").write_text("a\n" * 1200)
    with pytest.raises(UserError, match=r"v1.0.en has 1,200 lines and .*v1.0.de.gz has 3\."):
        read(prefix)


@pytest.mark.parametrize(
    ("name", "languages", "message"),
    [
        ("v1.0", Languages(), r"\(v1.0.de.gz, v1.0.en\), as in data.source=en"),
        ("v1.0", Languages("en", "fr"), r"v1.0.fr does not exist; .* has v1.0.de.gz, v1.0.en"),
        ("v2", EN_DE, "There is no parallel text at"),
        ("v1.0.en", EN_DE, r"line 1: 1 column\(s\), not 2.*by their PREFIX"),
    ],
)
def test_mistakes_name_their_remedy(prefix, name, languages, message):
    with pytest.raises(UserError, match=message):
        read(prefix.with_name(name), languages)


@pytest.mark.parametrize(
    "table",
    [
        'Say "a"\t"b"\n\nc\t\n',
        'Source\tTarget\n"Say ""a"""\t"b"\t\n\t\nc\t',
        'id\tDE\tEN\n1\t"b"\tSay "a"\n\n2\t\tc\n',
    ],
)
def test_a_tsv_may_name_its_columns(tmp_path, table):
    (tmp_path / "pairs.tsv").write_text(table)
    assert read(tmp_path / "pairs.tsv") == [('Say "a"', '"b"'), ("", ""), ("c", "")]


@pytest.mark.parametrize(
    "table",
    [
        'Title\t\n"de"\t"en"\n"Hund"\t"dog"\n',
        "# Exported today\nde\ten\nHund\tdog\n",
        '\n"dog"\t"Hund"\n',
    ],
)
def test_a_spreadsheets_title_and_quotes_are_not_pairs(tmp_path, table):
    (tmp_path / "pairs.tsv").write_text(table)
    assert read(tmp_path / "pairs.tsv") == [("", ""), ("dog", "Hund")]


SIDE = st.text(st.sampled_from([*',;\t\n" é\u2028']), max_size=4).map("x{}".format)


@given(pairs=st.lists(st.tuples(SIDE, SIDE), max_size=3), delimiter=st.sampled_from(",;"))
def test_a_csv_with_a_header_comes_back_on_single_lines(tmp_path_factory, pairs, delimiter):
    path = tmp_path_factory.getbasetemp() / "pairs.csv"
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        rows = [("DE", "id", "EN"), *((german, 1, english) for english, german in pairs)]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert read(path) == [tuple(side.replace("\n", " ") for side in pair) for pair in pairs]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("dog,Hund\nYes, please,Ja\n", "line 2: .* under the header source,target"),
        ("French,English\nchien,dog\n", "line 1: the columns are French and English"),
        ('en,de\n"a\nb",c\nYes, please,Ja\n', r"line 4: 3 column\(s\), not 2"),
        ('en,de\na,b\n"c,d\ne,f\n', "line 3: a quotation mark opens"),
    ],
)
def test_a_doubtful_csv_is_refused(tmp_path, table, message):
    (tmp_path / "pairs.csv").write_text(table)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "pairs.csv")


@pytest.mark.parametrize(
    "table",
    [
        "German\tEnglish\nJa, gern\tYes, please\n",
        "Deutsch;English text\nJa, gern;Yes, please\n",
        "id\tde-DE\ten_US\n1\tJa, gern\tYes, please\n",
        "Phrases\tJune\nde\ten\nJa, gern\tYes, please\n",
        "tgt\tsrc\nJa, gern\tYes, please\ntgt\tsrc\n",
        'de\ten\n"Ja, gern"\t"Yes, please"\n',
        '"Yes, please","Ja, gern"\n',
        'de\ten\n"Ja,\ngern"\t"Yes,\nplease"\n',
        json.dumps({"de": "Ja, gern", "en": "Yes, please"}),
        json.dumps([{"translation": {"de": "Ja, gern", "en": "Yes, please"}}]),
        workbook({"A": [("German", "English"), ("Ja, gern", "Yes, please")]}),
        workbook({"A": [("Yes, please", "Ja, gern")]}),
    ],
    ids=lambda table: table if isinstance(table, str) else "workbook",
)
def test_the_direction_is_the_one_asked_for(tmp_path, table):
    (tmp_path / "pairs.csv").write_bytes(table.encode() if isinstance(table, str) else table)
    assert [pair for pair in read(tmp_path / "pairs.csv") if any(pair)] == [
        ("Yes, please", "Ja, gern")
    ]


@pytest.mark.parametrize(
    ("table", "languages", "pairs"),
    [
        ("Klingon\tEnglish\nghobe\tno\n", Languages("en", "tlh"), [("no", "ghobe")]),
        ("German\tEnglish\nnein\tno\n", Languages(), [("nein", "no")]),
        ("English\tEnglisch\n", EN_DE, [("English", "Englisch")]),
        ("it\tes\n", EN_DE, [("it", "es")]),
        ("it\tes\n", Languages(), [("it", "es")]),
    ],
)
def test_a_first_row_that_names_a_language(tmp_path, table, languages, pairs):
    (tmp_path / "pairs.tsv").write_text(table)
    assert read(tmp_path / "pairs.tsv", languages) == pairs


def test_one_languages_file_is_not_split_at_its_commas(tmp_path):
    (tmp_path / "train.en").write_text("Yes, please\nNo, thanks\n")
    with pytest.raises(UserError, match=r"line 1: 1 column.*by their PREFIX"):
        read(tmp_path / "train.en")


def test_speech_keeps_its_quotation_marks(tmp_path):
    (tmp_path / "pairs.tsv").write_text('"Yes."\t"Ja."\ndog\tHund\n')
    assert read(tmp_path / "pairs.tsv") == [('"Yes."', '"Ja."'), ("dog", "Hund")]


def test_a_third_column_is_refused(tmp_path):
    (tmp_path / "pairs.tsv").write_text("a\tb\nc\td\te\n")
    with pytest.raises(UserError, match=r"line 2: 3 column\(s\)"):
        read(tmp_path / "pairs.tsv", Languages())


def test_a_tfds_translation_set_is_read(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    class JaxptPairs(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.Translation(["de", "en"])
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, manager):
            splits = {"train": PAIRS, "validation": PAIRS[:1]}
            return {name: self._generate_examples(pairs) for name, pairs in splits.items()}

        def _generate_examples(self, pairs):
            return ((number, {"en": en, "de": de}) for number, (en, de) in enumerate(pairs))

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    assert read("tfds:jaxpt_pairs") == PAIRS
    assert read("tfds:jaxpt_pairs", split="valid") == PAIRS[:1]
    with pytest.raises(UserError, match="two of its fields: de, en"):
        read("tfds:jaxpt_pairs", Languages("en", "fr"))


@pytest.mark.full
def test_multi30k_has_its_published_sizes(real_data):
    assert [len(read("multi30k", split=split)) for split in ("train", "valid")] == [29_000, 1_014]
    assert (
        read("multi30k:test")[0][1] == "Ein Mann mit einem orangefarbenen Hut, der etwas anstarrt."
    )


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("German words/sentences\tEnglish words/sentences\n", "{1}\t{0}"),
        ("Deutsch\tEnglisch\n", "{1}\t{0}"),
        ("Source (German)\tTarget (English)\n", "{1}\t{0}"),
        ("target_text\tsource_text\n", "{1}\t{0}"),
        ("0\t1\n", "{0}\t{1}"),
        ("My phrases\t\n", "{0}\t{1}"),
        ("", "{0}\t{1}\tCC-BY 2.0 (France) Attribution: tatoeba.org #1"),
        ("", "12\t{0}\t345\t{1}"),
        ("", "1.06\t{0}\t{1}"),
    ],
)
def test_only_sentences_become_pairs(tmp_path, header, row):
    pairs = [("Go.", "Geh."), ("12", "12"), ("Run!", "")]
    (tmp_path / "a.txt").write_text(header + "".join(row.format(*pair) + "\n" for pair in pairs))
    assert list(filter(any, read(tmp_path / "a.txt"))) == pairs


def test_a_csv_of_hugging_faces_translation_objects_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("id,translation\n0,\"{'de': 'Geh.', 'en': 'Go.'}\"\n")
    with pytest.raises(UserError, match="holds both languages"):
        read(tmp_path / "a.csv")
