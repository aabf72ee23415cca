import random

import pytest

from jaxpt import UserError
from jaxpt.data.word_sets import read_analogies, read_rated_pairs
from tests.saved import workbook

PAIRS = [("tiger", "cat", 7.35), ("book", "paper", 7.0), ("King", "1984", 0.5)]


def laid_out(row, header="", end="\n"):
    return header + "".join(row.format(*pair, id=i) + end for i, pair in enumerate(PAIRS))


LAYOUTS = {
    "tabs": laid_out("{}\t{}\t{}"),
    "commas": laid_out("{}, {}, {}", end="\r\n"),
    "spaces": laid_out(" {}  {} {} ", "Word 1 Word 2 Human (mean)\r", end="\r"),
    "quotes": laid_out('"{}","{}","{}"', '\ufeff"a","b","c"\n'),
    "spaces and quotes": laid_out('"{}" "{}" {}'),
    "wide digits": laid_out("{}\t{}\t{}").replace("7", "\N{FULLWIDTH DIGIT SEVEN}"),
    "decimal commas": laid_out("{};{};{}", "Wort 1;Wort 2;Wert\n").replace(".", ","),
    "comments and gaps": laid_out("{},{},{}", "# from 2002, with 13, 16\n", end="\n,,\n\n"),
    "title": laid_out("{},{},{}", "Our ratings,,\nfirst,second,score\n"),
    "index column": laid_out("{id},{},{},{}", ",word1,word2,similarity\n"),
    "named column": laid_out("{}\t{}\t13\t{}", "a\tb\traters\tscore\n"),
    "deviation first": laid_out("{}\t{}\t0.4\t{}", "a\tb\tscore_sd\tscore\n"),
    "raters' marks": laid_out("{}\t{}\t{}\t9\t4"),
    "comment with another separator": laid_out("{}\t{}\t{}", "# from 2002, with 13, 16\n"),
    "spaces and decimal commas": laid_out("{} {} {}").replace(".", ","),
    "json": laid_out('{{"word1": "{}", "word2": "{}", "similarity": {}}}'),
    "rating first": laid_out("{2},{0},{1}", "score,a,b\n"),
    "count first": laid_out("{}\t{}\t1{id}\t{}", "a\tb\tnum_ratings\trating\n"),
    "mean last": laid_out("{}\t{}\t9\t4\t{}", "a\tb\trating1\trating2\tmean\n"),
    "pandas' numbers": laid_out("{id},{},{},{}", ",0,1,2\n"),
    "tag first": laid_out("t\t{}\t{}\t{}"),
    "wordsim": laid_out("{},{},{},9,6", "Word 1,Word 2,Human (mean),1,2\n"),
    "simlex": laid_out("{}\t{}\tN\t{}\t1", "word1\tword2\tPOS\tSimLex999\tSimAssoc333\n"),
    "scws": laid_out('{id}\t{}\tn\t{}\tv\t" a , <b> b </b>\t1 , 2 , 3 <b> c </b>\t{}\t3.0\t1.0'),
}


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "set").write_bytes(text.encode())
        return tmp_path / "set"

    return write


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rated_pairs_are_read_in_any_layout(file, layout):
    assert read_rated_pairs(file(LAYOUTS[layout])) == PAIRS


def test_rated_pairs_in_a_workbook(tmp_path):
    (tmp_path / "set").write_bytes(workbook({"A": [["Ratings"], ("a", "b", "score"), *PAIRS]}))
    assert read_rated_pairs(tmp_path / "set") == PAIRS


def test_a_typeset_minus_sign(file):
    assert read_rated_pairs(file("hot,cold,\N{MINUS SIGN}1.5\n")) == [("hot", "cold", -1.5)]


@pytest.mark.parametrize("row", ["{}\t{}\t{}\t0.4", "{}\t{}\t13\t{}", "{}\t{}\t{}\t13"])
def test_columns_that_may_each_be_the_rating_are_refused(file, row):
    with pytest.raises(UserError, match="numbers in columns 3, 4"):
        read_rated_pairs(file(laid_out(row)))


@pytest.mark.parametrize("line", ["a,b", "a,b,high", "a,b,nan", "a,b,7,5", ",b,1", "a\tb\t1"])
def test_a_bad_pair_is_named(file, line):
    with pytest.raises(UserError, match="set, line 4: "):
        read_rated_pairs(file(laid_out("{},{},{}") + line))


def test_a_bad_first_pair_is_never_dropped_in_silence(file):
    with pytest.raises(UserError, match="line 2"):
        read_rated_pairs(file(laid_out("{},{},{}", "a,b,score\ncar,bus,n/a\n")))
    with pytest.raises(UserError, match="line 1: 'car,bus,n/a' is not"):
        read_rated_pairs(file(laid_out("{},{},{}", "car,bus,n/a\n")))


def test_analogies_belong_to_the_last_section_opened(file):
    questions = read_analogies(file("a b c d\r\n\r\n: gram one\r\ne\tf  g h \r\n"))
    assert questions == [("questions", list("abcd")), ("gram one", list("efgh"))]


@pytest.mark.parametrize(
    "text",
    [
        ": one,,,\na,b,c,d\n",
        ": one\na, b, c, d\n",
        "word1,word2,word3,word4\n: one\na,b,c,d\n",
        "0,1,2,3\n: one\na,b,c,d\n",
        ": one;;;;\na;b;c;d;\n",
        '": one"\t""\n"a"\t"b"\t"c"\t"d"\n',
    ],
)
def test_analogies_from_a_spreadsheet(file, text):
    assert read_analogies(file(text)) == [("one", list("abcd"))]


def test_commas_may_be_part_of_an_analogys_words(file):
    line = "1,000 2,000 3,000 four"
    assert read_analogies(file(line)) == [("questions", line.split())]


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_analogies, ": one\na b c\n", "line 2: an analogy has four words"),
        (read_analogies, "a,b,c,d,remark\n", "'a,b,c,d,remark' has 5"),
        (read_analogies, ": one\n", "no questions"),
        (read_rated_pairs, "", "is empty"),
        (read_rated_pairs, "a b c d\n", "no rated word pairs"),
    ],
)
def test_a_file_of_another_kind_is_refused(file, read, text, message):
    with pytest.raises(UserError, match=message):
        read(file(text))


def test_damaged_pairs_raise_nothing_but_user_errors(file):
    draw, outcomes = random.Random(0), set()
    for _ in range(1000):
        text = list(draw.choice(list(LAYOUTS.values())))
        for _ in range(draw.randint(1, 9)):
            text[draw.randrange(len(text))] = draw.choice(["", *'\t,; \n"1a'])
        try:
            outcomes.add(bool(read_rated_pairs(file("".join(text)))))
        except UserError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "size", "first"),
    [
        ("EN-WS-353-ALL.txt", 353, ("love", "sex", 6.77)),
        ("EN-RW-STANFORD.txt", 2034, ("squishing", "squirt", 5.88)),
        ("SimLex-999.txt", 999, ("old", "new", 1.58)),
        ("SCWS/ratings.txt.gz", 2003, ("Brazil", "nut", 1.1)),
    ],
)
def test_the_authors_files_are_read(real_data, name, size, first, capsys):
    pairs = read_rated_pairs(real_data / "word-similarity" / name)
    assert (len(pairs), pairs[0], capsys.readouterr().err) == (size, first, "")


def test_two_named_ratings_are_refused(file):
    with pytest.raises(UserError, match="numbers in columns 3, 4"):
        read_rated_pairs(file(laid_out("{}\t{}\t{}\t5", "a\tb\trelatedness\tsimilarity\n")))


def test_the_names_of_records_are_no_analogy(file):
    record = '{"a": "p", "b": "q", "c": "r", "target": "s"}'
    assert read_analogies(file(record)) == [("questions", list("pqrs"))]
