"""Choosing among answers to a question, or endings to a text."""
