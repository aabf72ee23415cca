"""Text to tokens: words, phrases, n-grams and subwords."""
