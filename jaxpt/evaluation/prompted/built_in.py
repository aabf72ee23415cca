"""The tasks of GPT (Radford et al., 2018), GPT-2 (2019) and GPT-3 (Brown et al., 2020).

The first two papers give the model no description, so their tasks set `describe=False`.
"""

import dataclasses
import functools

from jaxpt.data.catalogue import CATALOGUE
from jaxpt.evaluation.prompted import readers
from jaxpt.evaluation.prompted.task import PromptTask

_COLA = PromptTask(
    data="cola:valid",
    demonstrations="cola:train",
    read=functools.partial(readers.read_sentences, "cola"),
    description="Each sentence is marked as acceptable or unacceptable English.",
    describe=False,
    prompt="",
    few_shot_prompt="acceptable:",
    ending="{sentence}",
    choices={label: label for label in ("unacceptable", "acceptable")},
    answer="label",
    rule="threshold",
    separator="\n",
    sample=True,
)
_SST2 = PromptTask(
    data="sst2:valid",
    demonstrations="sst2:train",
    read=functools.partial(readers.read_sentences, "sst2"),
    description="Say whether each film review is very positive or very negative.",
    describe=False,
    prompt="{sentence} very",
    choices={label: label for label in ("negative", "positive")},
    answer="label",
    rule="sum",
)
_RACE = PromptTask(
    data=("race:test-middle", "race:test-high"),
    read=readers.read_choices,
    description="Read each article, and answer the question about it.",
    describe=False,
    prompt="Article: {context}\n\nQuestion: {question}\nAnswer:",
    choices="choices",
    answer="label",
    rule="per_token",
    related_by="context",
    sample=True,
)
_WINOGRAD = PromptTask(
    data="winograd:test",
    read=readers.read_winograd,
    description="In each sentence, a pronoun has been replaced by what it refers to.",
    describe=False,
    prompt="{before}",
    choices="referents",
    ending="{after}",
    answer="label",
    rule="ending",
    related_by="before",  # a schema's twin would give its answer away
    sample=True,
)
_LAMBADA = PromptTask(
    data="lambada:test",
    read=readers.read_lambada,
    description="Give the last word of each passage.",
    describe=False,
    prompt="{passage}",
    few_shot_prompt="{passage} ____. ->",
    answer="word",
    rule="greedy",
)
_CBT = PromptTask(
    data=("cbt:valid-cn", "cbt:valid-ne"),
    read=readers.read_cbt,
    description="Continue each story, with a word that it has used before.",
    describe=False,
    prompt="{before}",
    choices="candidates",
    ending="{after}",
    answer="label",
    rule="sum",
    related_by="sentences",  # the passages overlap
    sample=True,
)
_COQA = PromptTask(
    data="coqa:valid",
    read=readers.read_coqa,
    description="Read each passage, and answer the questions about it in a few words.",
    describe=False,
    prompt="{story}\n\n{history}Q: {question}\n\nA:",
    answer="answers",
    rule="coqa",
    related_by="story",
    sample=True,
)
_TLDR = PromptTask(
    data="cnn-dailymail:test",
    description="Summarise each news article in three sentences.",
    describe=False,
    prompt="{article}\nTL;DR:",
    answer="highlights",
    rule="rouge",
    max_new_tokens=100,
    top_k=2,
    stop=(),
    keep_start=True,
    sample=True,
)
_CHOICE = PromptTask(
    data=(),
    read=readers.read_choices,
    description="Continue each text with the right answer.",
    describe=False,
    prompt="{text}",
    choices="choices",
    answer="label",
    rule="per_token",
)


def _translation(source: str, target: str) -> PromptTask:
    names = {"en": "English", "fr": "French"}
    return PromptTask(
        data=f"wmt14-fr-en:test.{source}",
        demonstrations=f"wmt14-fr-en:valid.{source}",
        read=functools.partial(readers.read_translations, source, target),
        description=f"Translate {names[source]} to {names[target]}.",
        describe=False,
        shots=8,
        prompt="{source} =",
        answer="target",
        rule="bleu",
        separator="\n",
        max_new_tokens=128,
        sample=True,
    )


def _science(name: str, prompt: str = "Question: {question}\nAnswer:") -> PromptTask:
    return PromptTask(
        data=f"{name}:test",
        demonstrations=f"{name}:train",
        read=readers.read_science_questions,
        description="Answer each question about science.",
        prompt=prompt,
        choices="choices",
        answer="label",
        rule="unconditional",
    )


def _synthetic(name: str, kinds: int, description: str, separator: str) -> PromptTask:
    return PromptTask(
        data=[f"{name}:{split}" for split in CATALOGUE[name].splits][:kinds],
        description=description,
        prompt="{context}",
        answer="completion",
        rule="exact_match",
        separator=separator,
        max_new_tokens=16,
        sample=True,
    )


PROMPT_TASKS = {
    "cola": _COLA,
    "glue:cola": _COLA,
    "sst2": _SST2,
    "glue:sst2": _SST2,
    "race": _RACE,
    "dprd": dataclasses.replace(
        _WINOGRAD, data="dprd:test", demonstrations="dprd:train", read=readers.read_dprd
    ),
    "lambada": _LAMBADA,
    "cbt": _CBT,
    "cbt:books": dataclasses.replace(
        _CBT,
        data="cbt:valid-books",
        read=readers.questions_from_books,
        section="kind",
        caveat="not comparable with published scores: the questions are built from the books",
    ),
    "winograd": _WINOGRAD,
    "coqa": _COQA,
    "tldr": _TLDR,
    "tldr:no-hint": dataclasses.replace(_TLDR, prompt="{article}\n"),
    "wmt14:en-fr": _translation("en", "fr"),
    "wmt14:fr-en": _translation("fr", "en"),
    "hellaswag": PromptTask(
        data="hellaswag:valid",
        read=readers.read_hellaswag,
        description="Finish each description of an activity in the most plausible way.",
        prompt="{context}",
        choices="endings",
        answer="label",
        rule="per_token",
        sample=True,
    ),
    "storycloze": dataclasses.replace(
        _CHOICE,
        data="storycloze:test",
        demonstrations="storycloze:valid",
        description="Each story has five sentences, and ends as one would expect.",
        describe=True,
    ),
    "arc-easy": _science("arc-easy"),
    "arc-challenge": _science("arc-challenge"),
    "openbookqa": _science("openbookqa", "{question}"),
    "arithmetic": _synthetic("arithmetic", 10, "Answer each question with a number.", "\n\n"),
    "scrambling": _synthetic("scrambling", 5, "Unscramble the letters into a word.", "\n"),
    "multiple_choice": _CHOICE,
}
