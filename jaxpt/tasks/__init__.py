"""Downstream tasks: methods that put a head on any `Encoder`."""
