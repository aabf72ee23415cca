"""The options of `LanguageModel.generate`, checked in one way for every model."""

from jaxpt.core.errors import UserError
from jaxpt.decoding.beam import BeamSearch
from jaxpt.decoding.sampling import Sampler


def check_generation(max_new_tokens: int, sampler: Sampler, search: BeamSearch) -> None:
    if max_new_tokens < 0:
        raise UserError(f"max_new_tokens cannot be negative, as {max_new_tokens} is.")
    if search.beams > 1 and sampler.temperature:
        raise UserError("Beam search does not sample. Leave out temperature, top_k and top_p.")
