"""Rules that pick one of an example's choices by the probability of text. The first wins a tie."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from jaxpt.core.errors import UserError
from jaxpt.evaluation.prompted.examples import Example
from jaxpt.evaluation.prompted.queries import Query
from jaxpt.evaluation.prompted.rules import Estimate, Record, Rule
from jaxpt.evaluation.standard_errors import bootstrap_error
from jaxpt.tasks.classify.metrics import class_metrics

_NO_QUESTION = "Answer:"


class Likeliest(Rule):
    """The choice with the highest log-probability."""

    needs_choices = True

    def pairs(self, query: Query) -> Iterable[tuple[str, str]]:
        """Each choice's context, and the text that is scored after it."""
        example = query.example
        if not example.joiner and not all(choice + example.ending for choice in example.choices):
            raise UserError(f"{example.place}: a choice is empty, so it cannot be scored.")
        return [(query.prompt, example.joiner + c + example.ending) for c in example.choices]

    def measures(self, pairs: Sequence[tuple[str, str]]) -> dict[str, np.ndarray]:
        """Each pair's score under the task's rule, and under those that cost no more."""
        tokens = self.model.token_loglikelihoods(pairs)
        sums = np.array([sum(score for score, _ in scores) for scores in tokens])
        return {
            "sum": sums,
            "per_token": sums / [max(len(scores), 1) for scores in tokens],
            "per_character": sums / [max(len(text.removeprefix(" ")), 1) for _, text in pairs],
        }

    def score(self, queries: Sequence[Query]) -> list[Record]:
        measures = self.measures([pair for query in queries for pair in self.pairs(query)])
        bounds = itertools.accumulate((len(q.example.choices) for q in queries), initial=0)
        records = []
        for query, (start, end) in zip(queries, itertools.pairwise(bounds), strict=True):
            picks = {name: int(values[start:end].argmax()) for name, values in measures.items()}
            prediction, label = picks[self.task.rule], query.example.label
            scores = {"accuracy": prediction == label}
            if len(picks) > 1:
                scores |= {f"accuracy_{name}": pick == label for name, pick in picks.items()}
            own = measures[self.task.rule][start:end].tolist()
            records.append({"choice_scores": own, "prediction": prediction, "scores": scores})
        return records


class PerToken(Likeliest):
    """The choice with the highest log-probability per token."""


class PerCharacter(Likeliest):
    """The choice with the highest log-probability per character."""


class Unconditional(Likeliest):
    """The choice with the highest log P(choice | prompt) - log P(choice | "Answer:")."""

    def measures(self, pairs: Sequence[tuple[str, str]]) -> dict[str, np.ndarray]:
        measures = super().measures(pairs)
        texts = list(dict.fromkeys(text for _, text in pairs))
        scores = self.model.loglikelihood([(_NO_QUESTION, text) for text in texts])
        alone = {text: score for text, (score, _) in zip(texts, scores, strict=True)}
        return measures | {"unconditional": measures["sum"] - [alone[text] for _, text in pairs]}


class Ending(Likeliest):
    """The choice after which the rest of the text has the highest log-probability."""

    def pairs(self, query: Query) -> Iterable[tuple[str, str]]:
        example = query.example
        if not example.ending.strip():
            raise UserError(
                f"{example.place}: no text follows the choice, so there is no ending to score. "
                "Add some, or use the rule sum."
            )
        return [(query.prompt + example.joiner + c, example.ending) for c in example.choices]

    def measures(self, pairs: Sequence[tuple[str, str]]) -> dict[str, np.ndarray]:
        return {"ending": super().measures(pairs)["sum"]}


class Threshold(Rule):
    """The second of two choices if the ending's mean log-probability is above a threshold."""

    needs_choices = learns = True

    def solved(self, example: Example) -> str:
        return f"{example.answers[0]}: {example.ending}"

    def room(self, example: Example) -> int:
        return self.model.count_tokens([example.joiner + example.ending])[0]

    def fit(self, queries: Sequence[Query]) -> None:
        """Takes the threshold with the best Matthews correlation."""
        means, labels = self._means(queries), np.array([query.example.label for query in queries])
        self.protocol = {
            "threshold": best_threshold(means, labels),
            "threshold_examples": len(queries),
        }

    def score(self, queries: Sequence[Query]) -> list[Record]:
        records = []
        for query, mean in zip(queries, self._means(queries).tolist(), strict=True):
            prediction = int(mean > self.protocol["threshold"])
            scores = {"accuracy": prediction == query.example.label}
            records.append({"mean": mean, "prediction": prediction, "scores": scores})
        return records

    def summarise(self, records: Sequence[Record]) -> dict[str, Estimate]:
        outcomes = np.array([(record["label"], record["prediction"]) for record in records])
        matthews = Estimate(_matthews(outcomes), bootstrap_error(outcomes, _matthews))
        return {"matthews": matthews, **super().summarise(records)}

    def _means(self, queries: Sequence[Query]) -> np.ndarray:
        for example in (query.example for query in queries):
            if len(example.choices) != 2 or not example.ending.strip():
                raise UserError(f"{example.place}: a threshold needs two labels and a text.")
        pairs = [(query.prompt, query.example.joiner + query.example.ending) for query in queries]
        scored = self.model.token_loglikelihoods(pairs)
        return np.array([np.mean([score for score, _ in tokens]) for tokens in scored])


def best_threshold(values: np.ndarray, labels: np.ndarray) -> float:
    """The lowest of the midpoints between values that predict labels 0 and 1 best, by Matthews."""
    distinct, order = np.unique(values), np.argsort(values)
    between = (distinct[1:] + distinct[:-1]) / 2 if len(distinct) > 1 else distinct
    below = np.searchsorted(values[order], between, side="right")
    ones_among_lowest = np.cumsum([0, *labels[order]], dtype=float)
    total, ones = len(values), ones_among_lowest[-1]
    covariance = ones * below - total * ones_among_lowest[below]
    spread = np.sqrt(ones * (total - ones) * (below * (total - below)))
    return float(between[np.argmax(covariance / np.maximum(spread, 1))])


def _matthews(outcomes: np.ndarray) -> float:
    """Of rows of (label, prediction)."""
    return class_metrics(outcomes[:, 0], outcomes[:, 1], 2, 1)["matthews"] or 0.0
