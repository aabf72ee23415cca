"""Scores a model on a task. `registry` lists the tasks, and holds `evaluate`."""
