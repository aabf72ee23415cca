import numpy as np
import pytest

from experiments.speed import fine_tuning
from jaxpt.encoder import Packed
from jaxpt.tasks.batches import Example
from tests import runs
from tests.berts import TOKENIZER, random_bert


def test_the_peer_gets_our_examples_with_no_more_padding_than_it_needs():
    method = random_bert().method
    a, b = method.tokenize_texts(["a", "b b"])
    pairs = {1: (a, b), 0: (a, a)}
    batch = fine_tuning.task_batch(
        [Example((method.pack_tokens(*pair),), {"label": label}) for label, pair in pairs.items()]
    )
    assert [TOKENIZER.decode(ids) for ids in batch["input_ids"]] == [
        "[CLS] a [SEP] b b [SEP]",
        "[CLS] a [SEP] a [SEP] [PAD]",
    ]
    assert batch["token_type_ids"].sum(1).tolist() == [3, 2]
    assert batch["attention_mask"].sum(1).tolist() == [6, 5]
    assert batch["labels"].tolist() == [1, 0]


def test_the_peer_sees_every_example_once_and_grouping_saves_it_padding():
    sizes = np.random.default_rng(0).integers(1, 30, 50)
    inputs = (Packed(dict.fromkeys(["ids", "segments"], np.ones(n, int)), n, (0,)) for n in sizes)
    examples = [Example((packed,), {"label": n}) for n, packed in enumerate(inputs)]
    epochs = [fine_tuning.epoch(examples, 8, 0, grouped) for grouped in (False, True)]
    for batches in epochs:
        assert sorted(np.concatenate([batch["labels"] for batch in batches])) == list(range(50))
    shuffled, grouped = (sum(batch["input_ids"].size for batch in batches) for batches in epochs)
    assert grouped < 0.8 * shuffled


@pytest.mark.full
def test_both_comparisons_run(tmp_path, capsys):
    corpus, table = runs.write_corpus(tmp_path / "corpus.txt"), tmp_path / "table.csv"
    table.write_text("text,label\n" + "the nab will,yes\na oak today,no\n" * 20)
    arguments = f"--pretrain {corpus} --variant tiny --pretrain-batch-size 2 --pretrain-steps 3"
    fine_tuning.main(f"{arguments} --task classify --set data.train={table} --steps 3".split())
    output = capsys.readouterr().out
    assert output.count("| jaxpt, ") == 2
    assert output.count("| transformers, ") >= 3
