import numpy as np
import pytest

from experiments.speed import fine_tuning
from jaxpt.tasks.batches import Example, collate
from tests import runs
from tests.berts import TOKENIZER, random_bert


def test_the_peer_gets_our_examples_with_no_more_padding_than_it_needs():
    method = random_bert().method
    a, b = method.tokenize_texts(["a", "b b"])
    examples = [Example((method.pack_tokens(a, b),)), Example((method.pack_tokens(a, a),))]
    batch = fine_tuning.task_batch(collate(examples, 4, 1, 16), np.array([1, 0, 0, 0]))
    assert [TOKENIZER.decode(ids) for ids in batch["input_ids"]] == [
        "[CLS] a [SEP] b b [SEP]",
        "[CLS] a [SEP] a [SEP] [PAD]",
    ]
    assert batch["token_type_ids"].sum(1).tolist() == [3, 2]
    assert batch["attention_mask"].sum(1).tolist() == [6, 5]
    assert batch["labels"].tolist() == [1, 0]


@pytest.mark.full
def test_both_comparisons_run(tmp_path, capsys):
    corpus, table = runs.write_corpus(tmp_path / "corpus.txt"), tmp_path / "table.csv"
    table.write_text("text,label\n" + "the nab will,yes\na oak today,no\n" * 20)
    arguments = f"--pretrain {corpus} --variant tiny --pretrain-batch-size 2 --pretrain-steps 3"
    fine_tuning.main(f"{arguments} --task classify --set data.train={table} --steps 3".split())
    output = capsys.readouterr().out
    assert output.count("| jaxpt |") == output.count("| transformers |") == 2
