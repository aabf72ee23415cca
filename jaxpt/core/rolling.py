"""The windows of `LanguageModel.rolling_loglikelihood`."""

from collections.abc import Iterator

from jaxpt.core.errors import UserError


def window_and_stride(window: int | None, stride: int | None, context: int) -> tuple[int, int]:
    """The two sizes, checked, with their defaults filled in."""
    window = context if window is None else window
    stride = window if stride is None else stride
    if not (2 <= window <= context and 1 <= stride <= window):
        raise UserError(
            f"The window ({window}) must be from 2 to the model's {context} "
            f"tokens, and the stride ({stride}) from 1 to the window."
        )
    return window, stride


def rolling_windows(length: int, window: int, stride: int) -> Iterator[tuple[slice, int]]:
    """Each window of a text that has something new, and how many of its last tokens it scores."""
    done = 0
    for start in range(0, length, stride):
        end = min(start + window, length)
        if end > (first := max(done, start + 1)):
            yield slice(start, end), end - first
        done = end
