"""The models that come as PyTorch files, told apart by their content."""

from jaxpt.core.errors import UserError
from jaxpt.core.files import PathLike
from jaxpt.core.interfaces import Model
from jaxpt.formats.cove import is_cove, read_cove
from jaxpt.formats.flair import is_flair, read_flair
from jaxpt.formats.torch_files import read_torch_file


def read_torch_model(path: PathLike, vectors: Model | None = None) -> Model:
    """`vectors` are for a model whose file leaves its word vectors out."""
    content = read_torch_file(path)
    if is_cove(content):
        return read_cove(path, content, vectors)
    if vectors is not None:
        raise UserError(f"{path} is not CoVe's LSTM, so it takes no +VECTORS. Leave them out.")
    if is_flair(content):
        return read_flair(path, content)
    raise UserError(
        f"{path} is a PyTorch file, but not one of Flair's character models or CoVe's LSTM. "
        "For a Hugging Face model, give its folder."
    )
