"""One task on one model: which examples are scored, after what, and the record of both."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxpt.core.errors import UserError, require_choice
from jaxpt.core.interfaces import LanguageModel
from jaxpt.core.progress import warn
from jaxpt.data import catalogue
from jaxpt.evaluation.prompted import choice_rules, rules
from jaxpt.evaluation.prompted.examples import Example, Reader
from jaxpt.evaluation.prompted.queries import Query, draw, fitted
from jaxpt.evaluation.prompted.rules import Record, Rule
from jaxpt.evaluation.prompted.task import PromptTask
from jaxpt.evaluation.result import Result

RECORD_FORMAT = 1

# A rule's docstring is its entry in the protocol.
RULES: dict[str, type[Rule]] = {
    "sum": choice_rules.Likeliest,
    "per_token": choice_rules.PerToken,
    "per_character": choice_rules.PerCharacter,
    "unconditional": choice_rules.Unconditional,
    "ending": choice_rules.Ending,
    "threshold": choice_rules.Threshold,
    "greedy": rules.Greedy,
    "exact_match": rules.ExactMatch,
    "f1": rules.WordF1,
    "coqa": rules.CoqaF1,
    "rouge": rules.Rouge,
    "bleu": rules.Bleu,
}


class Trial:
    """Making one reads and checks the data. `task.shots` and `describe` are taken as they are."""

    def __init__(
        self, model: LanguageModel, task: PromptTask, reader: Reader, limit: int | None, seed: int
    ) -> None:
        require_choice("The rule", task.rule, RULES)
        if RULES[task.rule].needs_choices and not task.choices:
            raise UserError(f"The rule {task.rule} compares choices, and this task has none.")
        if RULES[task.rule].learns and not task.demonstrations:
            raise UserError(f"The rule {task.rule} is fitted on --demonstrations FILE. Give one.")
        self.model, self.task, self.limit, self.seed = model, task, limit, seed
        self.rule = RULES[task.rule](model, task, seed)
        self._read = functools.partial(reader.examples, shots=task.shots)
        self.examples = [example for source in task.sources() for example in self._read(source)]
        self.queries = self._queries(self._limited(self.examples, task.sample))

    def run(self, name: str) -> tuple[Result, list[Record]]:
        if self.rule.learns and self.task.demonstrations:
            training = self._read(self.task.demonstrations)
            self.rule.fit(self._queries(self._limited(training, sample=True)))
        scored = zip(self.queries, self.rule.score(self.queries), strict=True)
        records = [_record(query, self.task.shots) | record for query, record in scored]
        estimates = self.rule.summarise(records)
        result = Result(
            task=name,
            protocol=self._protocol(),
            examples=len(records),
            metrics={metric: one.value for metric, one in estimates.items()},
            standard_errors={metric: one.standard_error for metric, one in estimates.items()},
        )
        sections = dict[str, list[Record]]()
        for record in records:
            sections.setdefault(record["section"], []).append(record)
        if len(sections) > 1:
            result["sections"] = [self._section(*section) for section in sections.items()]
        return result, records

    def _limited(self, examples: Sequence[Example], sample: bool) -> Sequence[Example]:
        if not sample:
            return examples[: self.limit]
        order = np.random.default_rng(self.seed % 2**32).permutation(len(examples))
        return [examples[at] for at in np.sort(order[: self.limit])]

    def _queries(self, examples: Sequence[Example]) -> list[Query]:
        task, queries = self.task, []
        for example in examples:
            pool = self._read(task.demonstrations or example.source) if task.shots else []
            solved = [self.rule.solved(one) for one in draw(example, pool, task.shots, self.seed)]
            room = self.rule.room(example)
            if room > self.model.context_length:
                raise UserError(
                    f"{example.place}: an answer of {room:,} tokens is longer than the model's "
                    f"context of {self.model.context_length:,}. Shorten or remove the example."
                )
            queries.append(fitted(self.model, task, example, solved, room))
        return queries

    def _section(self, name: str, records: Sequence[Record]) -> dict[str, Any]:
        metric, (value, error) = next(iter(self.rule.summarise(records).items()))
        return {"section": name, "examples": len(records), metric: value, "standard_error": error}

    def _protocol(self) -> dict[str, Any]:
        task, queries = self.task, self.queries
        sizes = {source: len(self._read(source)) for source in task.sources()}
        whole = sum(catalogue.check_size(source, size) or size for source, size in sizes.items())
        which = f", drawn by seed {self.seed}" if task.sample else ", the first"
        partial = f"{len(queries):,} of {whole:,} examples"
        if len(queries) < (present := len(self.examples)):
            partial += which + (f", among the {present:,} in the files" if present != whole else "")
        fitting = sum(query.shots for query in queries)
        dropped = task.shots * len(queries) - fitting
        truncated = sum(query.truncated for query in queries)
        if dropped or truncated:
            warn(
                f"To fit the context of {self.model.context_length:,} tokens, {dropped:,} "
                f"demonstration(s) were dropped and {truncated:,} prompt(s) cut."
            )
        pool = task.demonstrations or "the other examples of the query's file"
        choices = task.choices if isinstance(task.choices, str) else task.choice_templates()
        return {
            "data": "; ".join(sizes),
            "partial": partial if len(queries) != whole else None,
            "caveat": task.caveat,
            "description": (task.describe and task.description) or None,
            "prompt": task.prompt_for(task.shots),
            "choices": choices or None,
            "ending": task.ending or None,
            "joiner": task.joiner,
            "rule": task.rule,
            "scoring": self.rule.__doc__,
            **self.rule.protocol,
            "shots": task.shots,
            "seed": self.seed,
            "demonstrations": pool if task.shots or self.rule.learns else None,
            "separator": task.separator if task.shots else None,
            "mean_shots": fitting / len(queries),
            "dropped_demonstrations": dropped,
            "truncated_prompts": truncated,
            "context_length": self.model.context_length,
        }


def _record(query: Query, shots: int) -> Record:
    example = query.example
    truth: Mapping[str, Any] = {"answers": list(example.answers)}
    if example.choices:
        truth = {**truth, "choices": list(example.choices), "label": example.label}
    return {
        "format": RECORD_FORMAT,
        "place": example.place,
        "section": example.section,
        "prompt": query.prompt,
        "ending": example.ending,
        "shots": shots,
        "dropped_demonstrations": shots - query.shots,
        "truncated": query.truncated,
        **truth,
    }
