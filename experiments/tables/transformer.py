"""The Transformer: BLEU from English to German, and the model's variations."""

from jaxpt import Cell, Run, Table
from jaxpt.studies.scales import Scale, on_a_tpu

COST = {
    "smoke": "two minutes on two cores",
    "small": "about 25 minutes of one core",
    "paper": on_a_tpu(6 * 25_000 * (19 * 70e6 * 100_000 + 213e6 * 300_000)),
}

_VARIATIONS = {
    "model.heads=1": 24.9,
    "model.heads=4": 25.5,
    "model.heads=16": 25.8,
    "model.heads=32": 25.4,
    "model.key_size=16": 25.1,
    "model.key_size=32": 25.4,
    "model.layers=2": 23.7,
    "model.layers=4": 25.3,
    "model.layers=8": 25.5,
    "model.dim=256 model.mlp_dim=2048": 24.5,
    "model.dim=1024 model.mlp_dim=2048": 26.0,
    "model.mlp_dim=1024": 25.4,
    "model.mlp_dim=4096": 26.2,
    "model.dropout=0": 24.6,
    "model.dropout=0.2": 25.5,
    "train.label_smoothing=0": 25.3,
    "train.label_smoothing=0.2": 25.7,
    "model.positions=learned": 25.7,
}
_BELOW_PAPER = ("model.heads=1", "model.key_size=16", "model.positions=learned")
_TOKENISED = "Ours is sacreBLEU. The paper's BLEU is of tokenised text, and is not comparable."


def get_tables(scale: str) -> list[Table]:
    at = Scale(scale)

    def model(settings: str = "", size: str = "base") -> Run:
        presets = ("transformer:tiny", "transformer:tiny", f"transformer:{size}")
        short = at.pick("model.layers=1 model.dim=16", "train.epochs=2", "")
        return at.translator(presets, f"{short} {settings}")

    def bleu(
        run: Run | None, split: str, paper: float, steps: int | None = None
    ) -> dict[str, Cell]:
        data = f"wmt14-de-en:{split}" if at.is_paper else f"multi30k:{split[:5]}"
        options = {"data": data, "limit": at.limit(1000)}
        step = steps if at.is_paper else None  # the last checkpoint, and not the average
        return {"BLEU": Cell(run, "translate/bleu", paper, options=options, step=step)}

    big = model(size="big") if at.is_paper else None
    variations = {"base": bleu(model(), "validation", 25.8, 100_000)}
    for settings, paper in _VARIATIONS.items():
        if at.is_paper or settings in _BELOW_PAPER:
            variations[settings] = bleu(model(settings), "validation", paper, 100_000)
    variations["big"] = bleu(big, "validation", 26.4, 300_000)
    return [
        Table(
            "English to German, on the test set",
            {"base": bleu(model(), "test", 27.3), "big": bleu(big, "test", 28.4)},
            source="Vaswani et al. (2017), Table 2, on newstest2014",
            note=_TOKENISED,
        ),
        Table(
            "Variations, on the development set",
            variations,
            source="Vaswani et al. (2017), Table 3, on newstest2013",
            note=_TOKENISED,
        ),
    ]
