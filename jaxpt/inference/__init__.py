"""Scoring and generating text with a trained network."""
