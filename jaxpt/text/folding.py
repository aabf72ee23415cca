"""The normaliser of an uncased vocabulary: BERT's, with Unicode case folding where a text needs it.

BERT lower-cases each character and drops every non-spacing mark. That keeps `STRASSE` from
`Straße`, `ΟΔΟΣ` from `οδος` and `IŞIK` from `ışık`, and takes the vowels out of Hindi and Thai.
transformers' `BertTokenizer` can express nothing else, so a text with next to none of those
characters keeps BERT's normaliser.
"""

import re
import unicodedata
from collections.abc import Mapping

from tokenizers import Regex, normalizers

_MIN_FREQUENCY = 5e-5  # among a text's characters; ß has about 2e-3 in German
# The accents of Latin, Greek and Cyrillic, Hebrew's and Arabic's optional vowels, and selectors.
_ACCENTS = (
    "[\u0300-\u036f\u0483-\u0487\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7\u064b-\u065f"
    "\u0670\u1ab0-\u1aff\u1dc0-\u1dff\u20d0-\u20ff\ufe00-\ufe0f\ufe20-\ufe2f]"
)


def uncased_normalizer(characters: Mapping[str, int]) -> normalizers.Normalizer:
    """For a text with these counts of characters."""
    least, marks, folds = _MIN_FREQUENCY * sum(characters.values()), 0, dict[str, int]()
    for character, count in characters.items():
        for part in unicodedata.normalize("NFD", character.lower()):
            if unicodedata.category(part) == "Mn":
                marks += 0 if re.match(_ACCENTS, part) else count
            elif _folded(part) != part:
                folds[part] = folds.get(part, 0) + count
    steps: list[normalizers.Normalizer]
    steps = [normalizers.Replace(c, _folded(c)) for c in sorted(folds) if folds[c] > least]
    if marks > least:
        first = normalizers.BertNormalizer(lowercase=True, strip_accents=False)
        steps = [first, normalizers.NFD(), normalizers.Replace(Regex(_ACCENTS), ""), *steps]
    else:
        steps = [normalizers.BertNormalizer(lowercase=True), *steps]
    return normalizers.Sequence(steps) if len(steps) > 1 else steps[0]


def _folded(character: str) -> str:
    # Both ı and i have the capital I, and the dot of İ goes with the accents.
    return "i" if character == "ı" else character.casefold()
