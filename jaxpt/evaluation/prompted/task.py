"""What a task is, and how a user's file gives one."""

import dataclasses
import functools
import os
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxpt.core.errors import UserError, require_choice
from jaxpt.core.files import PathLike, as_path
from jaxpt.core.user_code import import_file
from jaxpt.data.tables import Row


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptTask:
    """A task for a language model. In a template, `{name}` stands for a column of the data."""

    data: PathLike | Sequence[PathLike]  # files, or names from the catalogue
    prompt: str  # a template
    answer: str  # the column of the label, or of the right text or texts
    rule: str
    # A column of lists; or templates; or for each label, a template.
    choices: str | Sequence[str] | Mapping[str, str] = ()
    ending: str = ""  # a template for the text that follows the choice
    description: str = ""  # the task in words, put before everything else
    demonstrations: str | None = None  # by default, the other examples of the query's file
    read: Callable[[str], Iterable[Mapping[str, Any] | Row]] | None = None  # by default, a table

    # The task's own protocol. Any other number of shots brings the description in.
    shots: int = 0
    describe: bool = True
    few_shot_prompt: str | None = None  # takes the prompt's place where there are demonstrations

    joiner: str = " "  # before an answer, unless the prompt is empty or ends in white space
    separator: str = "\n\n"  # after each demonstration
    related_by: str | None = None  # a column; rows with a text in common there are kept apart
    section: str | None = None  # a column to break the scores down by, in place of the file
    sample: bool = False  # whether a limit draws by seed, since the first rows are not typical
    caveat: str | None = None

    max_new_tokens: int = 32
    stop: Sequence[str] = ("\n",)
    top_k: int | None = None
    keep_start: bool = False  # a long prompt loses what precedes its last line, not its beginning

    def sources(self) -> list[str]:
        if isinstance(self.data, str | os.PathLike):
            return [os.fspath(self.data)]
        return [os.fspath(source) for source in self.data]

    def prompt_for(self, shots: int) -> str:
        return self.few_shot_prompt if shots and self.few_shot_prompt is not None else self.prompt

    def choice_templates(self) -> list[str]:
        if isinstance(self.choices, str):
            return []
        return list(self.choices.values() if isinstance(self.choices, Mapping) else self.choices)

    def columns(self) -> list[str]:
        """All that the task reads of a row."""
        templates = [self.prompt, self.few_shot_prompt or "", self.ending, *self.choice_templates()]
        names = [name for template in templates for _, name in pieces(template)]
        names += [self.choices if isinstance(self.choices, str) else None]
        names += [self.answer, self.related_by, self.section]
        return list(dict.fromkeys(filter(None, names)))


@functools.cache
def pieces(template: str) -> list[tuple[str, str | None]]:
    """Each run of plain text, and the column that follows it."""
    try:
        parsed = list(string.Formatter().parse(template))
        if not any(name == "" or spec or conversion for _, name, spec, conversion in parsed):
            return [(text, name) for text, name, _, _ in parsed]
    except ValueError:
        pass
    raise UserError(
        f"{template!r} is not a template. Write {{name}} for a column, and a brace twice to "
        "keep it."
    )


def task_in_file(file: str, name: str) -> PromptTask:
    """The task that a Python file defines. Its data may lie beside the file."""
    found = {k: v for k, v in vars(import_file(file)).items() if isinstance(v, PromptTask)}
    if not found:
        raise UserError(f"{file} defines no task. Write TASK = jaxpt.PromptTask(...) in it.")
    if not name and len(found) > 1:
        raise UserError(f"{file} defines {', '.join(found)}. Choose one, as {file}:{min(found)}.")
    name = name or min(found)
    require_choice(f"The task in {file}", name, found)
    task = found[name]

    def beside(source: str) -> str:
        path = as_path(file).parent / source
        return str(path) if path.exists() else source

    return dataclasses.replace(
        task,
        data=[beside(source) for source in task.sources()],
        demonstrations=task.demonstrations and beside(task.demonstrations),
    )
