"""Readers, the catalogue of named data sets, and the token store."""
