"""Taggers and answerers from transformers predict here what they do there."""

import string

import numpy as np
import pytest

import jaxpt
from jaxpt.data.conll import read_tagged
from jaxpt.data.labelled import read_squad
from tests import encoders

pytestmark = pytest.mark.full


def saved(folder, kind, **settings):
    import torch
    import transformers

    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *encoders.NAMES, *letters]
    tokenizer = transformers.BertTokenizer(vocab={piece: i for i, piece in enumerate(pieces)})
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(pieces), intermediate_size=16, initializer_range=0.1, **sizes, **settings
    )
    torch.manual_seed(0)
    model = getattr(transformers, kind)(config).eval().requires_grad_(False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def test_a_tagger_reads_each_words_first_piece(tmp_path):
    labels = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
    theirs, tokenizer = saved(tmp_path, "BertForTokenClassification", id2label=labels)
    words = [word for word, _ in encoders.story(np.random.default_rng(0), 6)]
    inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
    best = theirs(**inputs).logits[0].argmax(-1).tolist()
    expected = [labels[best[inputs.word_to_tokens(index).start]] for index in range(len(words))]
    assert len(set(expected)) > 1
    assert jaxpt.load(tmp_path).tag([words]) == [expected]


def test_an_answerer_picks_the_best_span_of_the_passage(tmp_path):
    theirs, tokenizer = saved(tmp_path, "BertForQuestionAnswering")
    data, expected = encoders.write_questions(tmp_path / "questions.json", 4), []
    for question in read_squad(data):
        inputs = tokenizer(question.text, question.passage, return_tensors="pt")
        outputs = theirs(**inputs)
        passage = [index for index, text in enumerate(inputs.sequence_ids()) if text == 1]
        _, first, last = max(
            (outputs.start_logits[0, i] + outputs.end_logits[0, j], i, j)
            for i in passage
            for j in passage
            if i <= j < i + 30
        )
        start, stop = inputs.token_to_chars(first).start, inputs.token_to_chars(last).end
        expected.append(question.passage[start:stop])
    assert [one["prediction"] for one in jaxpt.load(tmp_path).predict_file(data)] == expected


def test_a_published_tagger_scores_well_on_conll2003(real_data):
    # It writes IOB2, and the file IOB1.
    data = real_data / "conll2003" / "eng.testa.gz"
    result = jaxpt.evaluate(jaxpt.load("dslim/bert-base-NER"), "conll2003", data=data, limit=64)
    assert result["protocol"]["partial"] == f"64 of {len(read_tagged(data)):,} examples"
    assert result["metrics"]["f1"] > 0.85
    assert result["metrics"]["accuracy"] > 0.97
