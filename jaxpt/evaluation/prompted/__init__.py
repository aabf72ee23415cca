"""Zero- and few-shot evaluation of any `LanguageModel`: a task is data, a prompt and a rule."""
