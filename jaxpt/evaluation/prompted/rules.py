"""How a model's response to a prompt becomes a score."""

import abc
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxpt.core.interfaces import LanguageModel, continue_texts
from jaxpt.evaluation.bleu import bleu
from jaxpt.evaluation.prompted.examples import Example
from jaxpt.evaluation.prompted.queries import Query
from jaxpt.evaluation.prompted.task import PromptTask
from jaxpt.evaluation.rouge import rouge
from jaxpt.evaluation.standard_errors import mean_error
from jaxpt.tasks.span.scoring import answer_scores

Record = dict[str, Any]  # what is known of one query. Its `scores` are averaged

_SUMMARY_SENTENCES = 3


class Estimate(NamedTuple):
    value: float | None
    standard_error: float | None


class Rule(abc.ABC):
    """One is made for each evaluation."""

    needs_choices = False
    learns = False  # whether `fit` must see training examples first

    def __init__(self, model: LanguageModel, task: PromptTask, seed: int) -> None:
        self.model, self.task, self.seed = model, task, seed
        self.protocol: dict[str, Any] = {}

    def solved(self, example: Example) -> str:
        """The example as a demonstration."""
        return example.prompt + example.joiner + example.answers[0] + example.ending

    def room(self, example: Example) -> int:
        """The tokens that must fit after the prompt."""
        texts = example.choices or example.answers[:1]
        return max(self.model.count_tokens([example.joiner + t + example.ending for t in texts]))

    def fit(self, queries: Sequence[Query]) -> None:
        raise TypeError(f"{self.task.rule} has nothing to fit")

    @abc.abstractmethod
    def score(self, queries: Sequence[Query]) -> list[Record]: ...

    def summarise(self, records: Sequence[Record]) -> dict[str, Estimate]:
        columns = {name: [r["scores"][name] for r in records] for name in records[0]["scores"]}
        return {name: Estimate(float(np.mean(v)), mean_error(v)) for name, v in columns.items()}


class Greedy(Rule):
    """The answer is right if each of its tokens is the likeliest. Perplexity is per answer."""

    def score(self, queries: Sequence[Query]) -> list[Record]:
        pairs = [(q.prompt, q.example.joiner + q.example.answers[0]) for q in queries]
        return [
            {
                "scores": {
                    "accuracy": all(is_greedy for _, is_greedy in tokens),
                    "loss": -sum(score for score, _ in tokens),
                    "last_token_accuracy": bool(tokens[-1][1]),
                }
            }
            for tokens in self.model.token_loglikelihoods(pairs)
        ]

    def summarise(self, records: Sequence[Record]) -> dict[str, Estimate]:
        means = super().summarise(records)
        loss, error = means.pop("loss")
        if loss is None or loss > 700:
            return means | {"perplexity": Estimate(None, None)}
        return means | {"perplexity": Estimate(math.exp(loss), error and math.exp(loss) * error)}


class Generated(Rule):
    """The model writes its answer, and `compare` scores that against the right ones."""

    def __init__(self, model: LanguageModel, task: PromptTask, seed: int) -> None:
        super().__init__(model, task, seed)
        self.protocol = {
            "decoding": "greedy" if task.top_k is None else f"sampled from the top {task.top_k}",
            "max_new_tokens": task.max_new_tokens,
            "stop": task.stop if isinstance(task.stop, str) else list(task.stop),
        }

    def room(self, example: Example) -> int:
        return min(self.task.max_new_tokens, self.model.context_length // 2)

    def score(self, queries: Sequence[Query]) -> list[Record]:
        task, prompts = self.task, [query.prompt for query in queries]
        outputs = continue_texts(
            self.model,
            prompts,
            task.max_new_tokens,
            stop=task.stop,
            top_k=task.top_k,
            seed=self.seed,
        )
        return [
            {"output": output, "scores": self.compare(output.strip(), query.example.answers)}
            for query, output in zip(queries, outputs, strict=True)
        ]

    @abc.abstractmethod
    def compare(self, output: str, answers: Sequence[str]) -> dict[str, float]: ...


class ExactMatch(Generated):
    """The output is one of the answers, but for white space around it."""

    def compare(self, output: str, answers: Sequence[str]) -> dict[str, float]:
        return {"accuracy": output in [answer.strip() for answer in answers]}


class WordF1(Generated):
    """F1 over words with the nearest answer, without case, punctuation or articles."""

    def compare(self, output: str, answers: Sequence[str]) -> dict[str, float]:
        scores = answer_scores([answers], [output])
        # Two texts of nothing but articles match, though they share no word.
        return {"f1": max(scores.values()), "exact_match": scores["exact_match"]}


class CoqaF1(WordF1):
    """F1 over words with the nearest answer, averaged over leaving each answer out in turn."""

    def compare(self, output: str, answers: Sequence[str]) -> dict[str, float]:
        compare = super().compare
        rests = [[*answers[:at], *answers[at + 1 :]] or answers for at in range(len(answers))]
        scores = [compare(output, rest) for rest in rests]
        return {name: float(np.mean([s[name] for s in scores])) for name in scores[0]}


class Rouge(Generated):
    """ROUGE F1 of the output's first three sentences, without stemming; L at summary level."""

    def compare(self, output: str, answers: Sequence[str]) -> dict[str, float]:
        scores = rouge(_sentences(output)[:_SUMMARY_SENTENCES], answers[0].splitlines())
        return {"rouge_average": sum(scores.values()) / len(scores), **scores}


def _sentences(text: str) -> list[str]:
    ends = r"(?:(?<=[.!?])|(?<=[.!?][\"”]))\s+(?=[\"“]?[A-Z])|\n"
    return [sentence for sentence in re.split(ends, text) if re.search(r"\w", sentence)]


class Bleu(Generated):
    """Corpus BLEU, by sacreBLEU."""

    def compare(self, output: str, answers: Sequence[str]) -> dict[str, float]:
        return {}

    def summarise(self, records: Sequence[Record]) -> dict[str, Estimate]:
        found = bleu([r["output"].strip() for r in records], [r["answers"][0] for r in records])
        self.protocol["signature"] = found.signature
        return {"bleu": Estimate(found.score, found.standard_error)}
