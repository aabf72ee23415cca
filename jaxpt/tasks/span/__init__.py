"""Questions that are answered by a span of a passage."""
