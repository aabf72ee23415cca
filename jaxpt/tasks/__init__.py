"""Downstream tasks: methods that put a head on any `Encoder`."""

TASK_METHODS = {
    "classify": "jaxpt.tasks.classify.task:Classify",
    "multiple_choice": "jaxpt.tasks.multiple_choice.task:MultipleChoice",
    "tag": "jaxpt.tasks.tag.task:Tag",
    "span": "jaxpt.tasks.span.task:Span",
}
