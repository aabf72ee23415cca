"""Flair: named entities and chunks, by the stack of embeddings."""

from jaxpt import Cell, Run, Table
from jaxpt.studies.scales import Scale, on_a_tpu

COST = {
    "smoke": "two minutes on two cores",
    "small": "about 15 minutes of one core",
    "paper": f"{on_a_tpu(6 * 36e6 * 5e9)}; LSTMs reach far less of it",
}


def get_tables(scale: str, data_train: str | None = None) -> list[Table]:
    at = Scale(scale, data_train)
    presets = ("glove:tiny", "glove", "glove:paper")
    glove = "glove-6b" if at.is_paper and not data_train else at.pretrained(presets, on="")
    flair = at.pretrained(
        ("flair:tiny", "flair:small", "flair:paper"), at.pick("", "train.steps=2000", ""), on="lm1b"
    )

    def scores(init: list[Run | str], entities: float, chunks: float) -> dict[str, Cell]:
        def tagger(settings: str) -> Run:
            preset = "conll2003:flair" if at.is_paper else "conll2003"
            return at.task(preset, init, f"head.spelling=false {settings}", seeds=at.pick(1, 1, 3))

        chunker = tagger("data.train=conll2000:train data.valid=none")
        return {
            "NER": Cell(tagger(""), "conll2003/f1", entities),
            "chunking": Cell(chunker, "conll2000/f1", chunks),
        }

    rows = {
        "GloVe": scores([glove], 88.54, 95.4),
        "Flair": scores([flair], 91.97, 96.68),
        "GloVe + Flair": scores([glove, flair], 93.07, 96.70),
    }
    if at.is_paper:
        published: list[Run | str] = [glove, "flair-forward", "flair-backward"]
        rows["GloVe + the published Flair"] = scores(published, 93.07, 96.70)
    return [
        Table(
            "Test F1 of a BiLSTM-CRF on CoNLL-2003 and CoNLL-2000",
            rows,
            source="Akbik et al. (2018), the rows Huang, proposed and proposed + word",
            note="The paper's NER also trains on the development set, and ours does not.",
        )
    ]
