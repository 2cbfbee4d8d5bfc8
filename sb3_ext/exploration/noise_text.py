"""Noise as text, such as ``adaptive-param_0.2,ou_0.2``."""

import math

PARAMETER, NORMAL, ORNSTEIN_UHLENBECK = KINDS = "adaptive-param", "normal", "ou"
_FORM = "Give none, or adaptive-param_SIZE, normal_SIZE or ou_SIZE, or the first and one other with a comma between."


def parse_noise(text: str) -> dict[str, float]:
    """The size of each kind of noise that the text names."""
    if not isinstance(text, str):
        raise ValueError(f"The noise must be text, such as 'adaptive-param_0.2', got {text!r}.")
    sizes: dict[str, float] = {}
    for part in [] if text.strip().lower() == "none" else text.split(","):
        kind, _, number = part.strip().lower().partition("_")
        try:
            size = float(number.replace("_", "?"))
        except ValueError:
            size = math.nan
        if kind not in KINDS or not 0 < size < math.inf:
            fault = "is no kind of noise" if kind not in KINDS else "needs a size above 0"
            raise ValueError(f"In the noise {text!r}, {part.strip()!r} {fault}. {_FORM}")
        if kind in sizes or {NORMAL, ORNSTEIN_UHLENBECK} <= {kind, *sizes}:
            raise ValueError(f"The noise {text!r} has two kinds of noise on the same thing. {_FORM}")
        sizes[kind] = size
    return sizes
