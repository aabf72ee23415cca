"""The runner, its optimizers and its logs."""
