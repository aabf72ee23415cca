import json
import math

import pytest

import jaxpt
from tests.language_models import Echo

pytestmark = pytest.mark.full


def test_the_harness_runs_each_kind_of_task(tmp_path):
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    rows = [
        {
            "context": "a cat",
            "choices": ["dog", "cat"],
            "label": 1,
            "say": " yes",
            "text": "ab cde",
        },
        {
            "context": "a cow",
            "choices": ["ox", "cow"],
            "label": 0,
            "say": " no",
            "text": "a c d efg",
        },
    ]
    common = {
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "doc_to_text": "context",
    }
    kinds = {
        "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "label"},
        "generate_until": {"doc_to_target": "say", "generation_kwargs": {"until": ["\n"]}},
        "loglikelihood_rolling": {"doc_to_target": "text"},
    }
    tasks = [{"task": kind, "output_type": kind, **common, **keys} for kind, keys in kinds.items()]
    results = lm_eval.simple_evaluate(
        jaxpt.harness_model(Echo(context_length=3)),
        tasks=tasks,
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )["results"]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    ours = jaxpt.evaluate(Echo(), "multiple_choice", data=tmp_path / "a.jsonl", rule="sum")
    assert results["multiple_choice"]["acc,none"] == ours["metrics"]["accuracy"] == 0.5
    assert results["generate_until"]["exact_match,none"] == 0.5
    # Every token counts, in a text within the context and in one beyond it.
    perplexity = results["loglikelihood_rolling"]["word_perplexity,none"]
    assert perplexity == pytest.approx(math.exp((2 + 3 + 1 + 1 + 1 + 3) / 6))
