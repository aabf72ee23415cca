"""A task of one's own for language models: textual entailment, asked as true or false.

jaxpt eval openai-community/gpt2 examples/entailment_task.py --shots 4

`data` may also be a table beside this file, with the columns that the prompt names.
"""

import jaxpt

TASK = jaxpt.PromptTask(
    data="rte:valid",
    demonstrations="rte:train",
    description="Say whether each claim follows from its text.",
    prompt="{sentence1}\nClaim: {sentence2} True or False?\nAnswer:",
    choices={"entailment": "True", "not_entailment": "False"},
    answer="label",
    rule="sum",
)
