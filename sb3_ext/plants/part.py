"""The base of the algorithm's parts that keep books, and hold no network."""

from copy import deepcopy
from typing import Any


class Part:
    """Its attributes are plain data and arrays, so that a saved model names no class of ours for them."""

    def state_dict(self) -> dict[str, Any]:
        return deepcopy(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(deepcopy(state))
