import collections
import itertools
import random
from fractions import Fraction

import pytest

import jaxpt
from jaxpt.data.corpus import Corpus
from jaxpt.text import wordpiece as wordpiece_training
from jaxpt.text.wordpiece import Merger, count_words, train_wordpiece


def plain_merges(words, floors):
    """The definition: everything is counted again for each merge."""
    spelt = {word: [word[0], *(f"##{c}" for c in word[1:])] for word in words}
    age = sorted({piece for pieces in spelt.values() for piece in pieces})
    for floor in floors:
        while True:
            single, pairs = collections.Counter(), collections.Counter()
            for word, pieces in spelt.items():
                single.update(pieces * words[word])
                pairs.update(list(itertools.pairwise(pieces)) * words[word])
            ranked = [
                (-Fraction(count, single[a] * single[b]), age.index(a), age.index(b), a, b)
                for (a, b), count in pairs.items()
                if count >= floor
            ]
            if not ranked:
                break
            a, b = min(ranked)[3:]
            age.append(a + b[2:])
            yield age[-1]
            for pieces in spelt.values():
                for place in range(len(pieces)):
                    if pieces[place : place + 2] == [a, b]:
                        pieces[place : place + 2] = [age[-1]]


def zipf_text(seed, distinct, length, letters):
    rng = random.Random(seed)
    words = ["".join(rng.choices(letters, k=rng.randint(2, 8))) for _ in range(distinct)]
    return words, " ".join(rng.choices(words, [1 / (r + 1) for r in range(distinct)], k=length))


def test_the_likeliest_pair_wins_and_not_the_commonest():
    merger = Merger({"hug": 10, "pug": 5, "pun": 12, "bun": 4, "hugs": 5})
    assert merger.merge_best() == "##gs"  # 5 / (20 x 5), while ##u ##g has 20 / (36 x 20)


@pytest.mark.parametrize("letters", ["ab", "abcdefghijkl"])  # two give runs, such as aaaa
def test_incremental_counts_give_the_merges_of_the_definition(letters):
    words = count_words([zipf_text(0, 80, 600, letters)[1]], lowercase=True)
    merger, merges = Merger(words), []
    for floor in (20, 5, 1):
        merger.set_floor(floor)
        merges += iter(merger.merge_best, None)
    assert len(merges) > 50
    assert merges == list(plain_merges(words, (20, 5, 1)))
    assert {p: n for p, n in zip(merger.pieces, merger.counts, strict=True) if n} == words


def test_common_words_are_whole_and_the_order_of_the_text_does_not_matter():
    words, text = zipf_text(1, 600, 8000, "abcdefghijkl")
    tokenizer = train_wordpiece([text], 200, lowercase=True)
    assert tokenizer.vocab_size == len(set(tokenizer.pieces)) == 200
    assert set(words[:40]) <= set(tokenizer.pieces)
    assert tokenizer.unknown not in tokenizer.encode(text)
    backwards = train_wordpiece(text.split()[::-1], 200, lowercase=True)
    assert backwards.to_bytes() == tokenizer.to_bytes()


def test_words_are_counted_as_they_will_be_encoded(monkeypatch):
    monkeypatch.setattr(wordpiece_training, "_CHARACTERS_AT_ONCE", 1)
    texts = ["Café, CAFE 中文", "  ", "cafe ##a", "x" * 101]
    assert count_words(texts, True) == {"cafe": 3, ",": 1, "中": 1, "文": 1, "#": 2, "a": 1}
    assert {"Café", "CAFE", "cafe"} < count_words(texts, False).keys()


def test_a_large_alphabet_keeps_its_commonest_characters_and_leaves_room_for_words():
    characters = [chr(0x4E00 + i) for i in range(200)]
    tokenizer = train_wordpiece([*characters, characters[-1], "the " * 9], 64, lowercase=True)
    assert tokenizer.vocab_size <= 64
    assert {"the", characters[-1]} < set(tokenizer.pieces)


def test_what_cannot_give_a_vocabulary():
    with pytest.raises(jaxpt.UserError, match="at least 64"):
        train_wordpiece(["a"], 10, lowercase=True)
    with pytest.raises(jaxpt.UserError, match="no words"):
        train_wordpiece(["\u200b"], 100, lowercase=True)


@pytest.mark.full
def test_a_vocabulary_from_wikipedia_suits_other_articles(real_data):
    tokenizer = train_wordpiece(
        Corpus(real_data / "wiki-sentences").texts(), 30_000, lowercase=True
    )
    text = next(Corpus("wikitext-2-raw:valid").texts())
    assert tokenizer.vocab_size == 30_000
    assert len(tokenizer.encode(text)) / sum(count_words([text], True).values()) < 1.1
