"""Downstream tasks: methods that put a head on any `Encoder`."""

TASK_METHODS = {
    "classify": "jaxpt.tasks.classify:Classify",
    "multiple_choice": "jaxpt.tasks.multiple_choice:MultipleChoice",
    "tag": "jaxpt.tasks.tag:Tag",
    "span": "jaxpt.tasks.span:Span",
}
