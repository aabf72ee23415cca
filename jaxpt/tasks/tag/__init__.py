"""A tag for each word: named entities, chunks, parts of speech."""
