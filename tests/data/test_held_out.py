import itertools
import json
import random
import re

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

import jaxpt
from jaxpt.data import passages
from jaxpt.data.corpus import Corpus
from jaxpt.data.held_out import Corpora, file_digests_of, held_out_source, text_overlap
from jaxpt.data.pair_split import PairSplit
from jaxpt.data.parallel import Languages, ParallelText
from jaxpt.data.passages import Excerpt, Lines
from jaxpt.data.seen import Seen, example_keys, held_out_rows
from jaxpt.utils.errors import UserError


def sentences(count, seed=0):
    draw = random.Random(seed)
    words = ["".join(draw.choices("abcdefghij", k=5)) for _ in range(2000)]
    return [" ".join(draw.choices(words, k=9)) for _ in range(count)]


@pytest.fixture
def write(tmp_path):
    def write(name, lines, end="\n"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text("".join(line + end for line in lines))
        return str(path)

    return write


def split(train, seen=None, seed=0, tests=(), **data):
    config = jaxpt.base_config("gpt")
    config.data.update(train=train, **{"valid_share": 0.05} | data)
    config.seed, config.eval.tasks = seed, tuple({"task": "perplexity", "data": t} for t in tests)
    return Corpora(config, seen or Seen())


def lines_of(corpus):
    return [line for text in corpus.documents() for line in text.split("\n") if line]


def test_each_line_is_on_one_side_whatever_the_seed(write):
    text = sentences(12_000)  # several chunks
    first, second = (split(write("a.txt", text), seed=seed) for seed in (0, 1))
    held_out = lines_of(first.valid)
    assert held_out == lines_of(second.valid)
    assert len(held_out) == 600
    assert lines_of(first.train) == [line for line in text if line not in set(held_out)]
    follows = dict(itertools.pairwise(text))
    assert sum(follows.get(a) == b for a, b in itertools.pairwise(held_out)) > 570
    assert first.valid_bytes() == len("".join(first.valid.texts()))


def test_the_limit_bounds_the_validation_text(write):
    train, valid = write("a.txt", sentences(3000)), write("b.txt", sentences(500, seed=1))
    for corpora in (split(train, valid_limit=2), split(train, valid=valid, valid_limit=2)):
        assert len(lines_of(corpora.valid)) == -(-2048 // 54)


def test_copies_of_a_held_out_line_are_not_trained_on(write):
    text = sentences(1000) * 3
    random.Random(0).shuffle(text)
    text[::2] = [f"{line.upper()} !".replace(" ", "  ") for line in text[::2]]
    corpora = split(write("a.txt", text))
    train, valid = (
        [tuple(re.findall(r"\w+", line.lower())) for line in lines_of(corpus)]
        for corpus in (corpora.train, corpora.valid)
    )
    assert len(valid) > 30
    assert not set(valid) & set(train)
    assert len(train) == 3 * (1000 - len(set(valid)))


def test_boilerplate_is_trained_on_and_not_scored(write):
    footer = "All rights are reserved by the publisher."
    text = [line for one in sentences(2000) for line in (one, footer)]
    corpora = split(write("a.txt", text))
    assert footer not in lines_of(corpora.valid)
    assert len(lines_of(corpora.valid)) > 50
    assert lines_of(corpora.train).count(footer) == 2000


def test_equal_records_stay_together_however_short(write):
    texts = [f"no {number % 200}" for number in range(1000)]
    corpora = split(write("a.jsonl", [json.dumps({"text": text}) for text in texts]))
    valid, train = list(corpora.valid.documents()), list(corpora.train.documents())
    assert 8 <= len(valid) <= 11
    assert train == [text for text in texts if text not in valid]


@pytest.mark.parametrize("space", [" ", ""])
def test_a_corpus_on_one_line_is_cut_by_its_content(write, space):
    text = " ".join(sentences(12_000))
    if not space:
        text = text.translate({ord(c): chr(0x4E00 + ord(c)) for c in " abcdefghij"})
    corpora = split(write("a.txt", [text], ""))
    train, valid = ("".join(corpus.texts()) for corpus in (corpora.train, corpora.valid))
    assert 0 <= len(text) - len(train) - len(valid) < 50  # a short piece may have a copy
    assert 0.05 <= len(valid) / len(text) < 0.06
    # A part of it is recognised, wherever that begins.
    part = Corpus(write("part.txt", [train[12_345:412_345]], ""))
    assert float(text_overlap({"text": corpora.trained_on()}, part).split("%")[0]) > 90
    assert text_overlap({"text": corpora.trained_on()}, Corpus(write("v.txt", [valid]))) is None


def test_a_folder_does_not_bring_validation_or_test_text_into_training(write, tmp_path):
    text = sentences(900)
    write("data/train.txt", text[:600] + text[650:660])
    valid, test = write("data/dev.txt", text[600:750]), write("data/test.txt", text[750:])
    corpora = split(str(tmp_path / "data"), valid=valid, tests=[test])
    assert lines_of(corpora.train) == text[:600]
    assert lines_of(corpora.valid) == text[600:750]


def test_a_mixture_s_corpora_all_lose_what_is_held_out(write):
    text = sentences(3000)
    sources = [write("a.txt", text[:2000]), write("b.txt", text[1000:])]
    corpora = split(sources, valid_share=0.2)
    held_out = set(lines_of(corpora.valid))
    assert held_out & set(text[1000:2000])
    for corpus, own in zip(corpora.mixed(sources), (text[:2000], text[1000:]), strict=True):
        assert lines_of(corpus) == [line for line in own if line not in held_out]


@pytest.mark.parametrize("text", [sentences(50), ["ann", "bo", "cy"]])
def test_the_same_text_for_training_and_validation_is_refused(write, text):
    with pytest.raises(UserError, match="nothing is left to train on"):
        split(write("a.txt", text), valid=write("b.txt", text, "\r\n"))


@pytest.mark.parametrize("max_keys", [1 << 17, 2000])
def test_what_a_parent_was_trained_on_is_never_held_out(write, monkeypatch, max_keys):
    monkeypatch.setattr("jaxpt.data.held_out._MAX_KEYS", max_keys)
    text = sentences(12_000)
    parent = split(write("a.txt", text), valid_share=0.02)
    seen, trained = parent.trained_on(), set(lines_of(parent.train))
    assert (len(seen.keys) == 2000) == (max_keys == 2000)
    same = split(write("same.txt", text), seen, valid_share=0.02)
    assert lines_of(same.valid) == lines_of(parent.valid)
    more = split(write("more.txt", text + sentences(3000, seed=1)), seen, valid_share=0.02)
    assert len(lines_of(more.valid)) > 100
    assert len(trained.intersection(lines_of(more.valid))) <= (0 if max_keys > 2000 else 76)
    part = write("part.txt", lines_of(parent.train)[:2000])
    with pytest.raises(UserError, match=r"init was trained on data\.valid"):
        split(write("new.txt", sentences(99, seed=2)), seen, valid=part)


def test_a_small_file_of_a_large_parent_is_not_validated_on(write, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxpt.data.held_out._MAX_KEYS", 200)
    write("all/large.txt", sentences(10_000))
    books = [write(f"all/{seed}.txt", sentences(500, seed)) for seed in range(1, 6)]
    parent = split(str(tmp_path / "all"), valid_share=0.01)
    trained = set(lines_of(parent.train))
    for book in books:
        valid = split(book, parent.trained_on()).valid
        assert not trained.intersection(lines_of(valid) if valid else ())


def test_a_large_parent_does_not_erase_its_childs_record():
    keys = example_keys((str(number),) for number in range(10_030))
    both = Seen.of([keys[30:]], max_keys=10) | Seen.of([keys[:30]])
    assert both.overlap(keys[:30]) == "about 30 of 30 examples"


def test_a_list_of_short_lines_is_compared_line_by_line(write):
    titles = [line[:17] for line in sentences(3000)]
    valid = random.Random(0).sample(titles, 300)
    corpora = split(write("a.txt", titles), valid=write("b.txt", valid))
    assert lines_of(corpora.train) == [title for title in titles if title not in valid]


def test_an_evaluators_bare_name_keeps_its_test_split_out_of_training(write, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPT_DATA_DIR", str(tmp_path))
    text = sentences(400)
    for number, name in enumerate(("train", "valid", "test")):
        write(f"ptb/ptb.{name}.txt", text[100 * number : 100 * number + 100])
    corpora = split(["ptb", write("a.txt", text[250:])], tests=["ptb"], valid_share=0.0)
    assert lines_of(corpora.train) == text[:100] + text[300:]


def test_files_of_one_name_each_have_a_digest(write):
    assert len(file_digests_of([write("a/t.txt", ["one"]), write("b/t.txt", ["two"])])) == 2


def test_a_tiny_text_holds_out_more_than_blank_lines(write):
    corpora = split(write("a.txt", ["", "", *sentences(3)]), valid_share=0.01)
    assert corpora.valid is None or lines_of(corpora.valid)


def test_nothing_is_held_out_of_what_a_parent_saw_whole(write):
    path = write("a.txt", sentences(1000))
    assert split(path, split(path, valid_share=0.0).trained_on()).valid is None


def test_an_excerpt_resumes_after_any_chunk(write, monkeypatch):
    monkeypatch.setattr("jaxpt.data.corpus._CHUNK_CHARACTERS", 700)
    monkeypatch.setattr(passages, "_FLUSH_LINES", 7)
    texts = [sentences(60, seed) for seed in range(3)]
    corpus = Corpus([write(f"{n}.txt", text) for n, text in enumerate(texts)])
    lines, kept = Lines(corpus), np.r_[3:20, 55:70, 150:170]
    excerpt = Excerpt(corpus, lines.spans(kept), lines.part_starts)
    assert lines_of(excerpt) == [[*itertools.chain(*texts)][n] for n in kept]
    chunks = list(excerpt.chunks())
    assert sum(chunk.ends_document for chunk in chunks) == 3
    for number, chunk in enumerate(chunks):
        assert list(excerpt.chunks(chunk.place)) == chunks[number + 1 :]


def test_the_keys_that_runs_store_never_change(write):
    lines = Lines(Corpus(write("a.txt", ["Hi.", "The quick brown fox jumps over it."])))
    assert lines.keys.tolist() == [
        47242767724389151,
        xxh3_64_intdigest(b"thequickbrownfoxjumpsoverit"),
    ]
    assert example_keys([("A  b", "C")]).tolist() == [xxh3_64_intdigest(b"ab\0c")]


def test_a_bare_name_is_the_validation_split():
    assert held_out_source(["rte", "rte:train", "a.txt"]) == ["rte:valid", "rte:train", "a.txt"]
    assert held_out_source("tfds:glue/rte") == "tfds:glue/rte:validation"
    assert held_out_source("multi30k") == "multi30k:valid"
    with pytest.raises(UserError, match="conll2000:test"):
        held_out_source("conll2000")


def test_rows_with_one_key_are_held_out_together():
    keys = example_keys((f"text {number % 50}",) for number in range(200))
    marks = held_out_rows(keys, 20)
    assert marks.sum() == 20
    assert not set(keys[marks]) & set(keys[~marks])
    assert not (held_out_rows(keys, 20, unfit=marks) & marks).any()


def test_a_sampled_record_estimates_the_overlap():
    keys = example_keys((str(number),) for number in range(40_000))
    seen = Seen.of([keys[:15_000], keys[15_000:30_000]], max_keys=3000)
    assert seen.fraction(keys[20_000:]) == pytest.approx(0.5, abs=0.04)
    assert seen.overlap(keys[20_000:]).startswith("about ")
    assert Seen.of([keys[:30]]).overlap(keys[20:60]) == "10 of 40 examples"


def test_a_sentence_s_translations_stay_on_one_side(write):
    sources = sentences(100) * 2
    train = write("a.tsv", [f"{source}\tziel {n}" for n, source in enumerate(sources)])
    valid = write("b.tsv", [f"{source}\tanders" for source in sources[:30]])
    config = jaxpt.base_config("transformer")
    config.data.update(train=train, valid_share=0.1)
    train_text, valid_text = (ParallelText(path, Languages()) for path in (train, valid))

    pairs = PairSplit(config, train_text, None, Seen())
    assert pairs.validation.sum() == 20
    assert (pairs.validation[:100] == pairs.validation[100:]).all()
    assert (pairs.training == ~pairs.validation).all()
    config.data.valid_share = 0.5
    child = PairSplit(config, train_text, None, pairs.trained_on())
    assert (child.validation == pairs.validation).all()

    config.data.valid = valid
    pairs = PairSplit(config, train_text, valid_text, Seen())
    assert pairs.training.tolist() == ([False] * 30 + [True] * 70) * 2
    with pytest.raises(UserError, match="nothing is left"):
        PairSplit(config, train_text, train_text, Seen())
