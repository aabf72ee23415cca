"""Plumbing that knows nothing of models: errors, files, the console, processes and hosts."""
