"""Downstream tasks: methods that put a head on any `Encoder`."""

TASK_METHODS = {
    "classify": "jaxpt.tasks.classify.task:Classify",
}
