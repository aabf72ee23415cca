"""Downstream tasks: methods that put a head on any `Encoder`."""

TASK_METHODS: dict[str, str] = {}
