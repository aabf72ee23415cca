"""A language model in plain Python, whose every score can be worked out by hand."""

import re

from jaxpt import LanguageModel
from jaxpt.models import before_stop


def tokens_of(text):
    return re.findall(r"\s*\S+|\s+", text)


class Echo(LanguageModel):
    """A token is a word. It costs 1 if it has come before, and is then greedy; else its size."""

    def __init__(self, context_length=1000, reply=lambda prompt: " yes\nno"):
        super().__init__()
        self.context_length, self.reply = context_length, reply
        self.pairs, self.prompts, self.texts = [], [], []

    def count_tokens(self, texts):
        return [len(tokens_of(text)) for text in texts]

    def token_loglikelihoods(self, pairs):
        self.pairs += pairs
        return [list(self._scores(*pair)) for pair in pairs]

    def _scores(self, context, continuation):
        seen = set(context.split())
        for word in map(str.strip, tokens_of(continuation)):
            yield (-1.0, True) if word in seen else (-float(max(len(word), 1)), False)
            seen.add(word)

    def loglikelihood(self, pairs):
        scored = self.token_loglikelihoods(pairs)
        return [(sum(s for s, _ in tokens), all(g for _, g in tokens)) for tokens in scored]

    def rolling_loglikelihood(self, texts, *, window=None, stride=None):
        self.texts += texts
        scored = [list(self._scores("", text))[1:] for text in texts]
        return [(sum(score for score, _ in tokens), len(tokens)) for tokens in scored]

    def generate(self, prompts, max_new_tokens=20, *, stop=(), **sampling):
        self.prompts += prompts
        replies = ("".join(tokens_of(self.reply(prompt))[:max_new_tokens]) for prompt in prompts)
        return [before_stop(reply, stop) for reply in replies]
