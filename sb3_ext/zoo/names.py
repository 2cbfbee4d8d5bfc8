"""Whose algorithm a name in the Zoo stands for."""

from sb3_ext._registry import ALGORITHMS


def is_ours(algo: str | None) -> bool:
    """Another plugin may have registered the same name, before us or after."""
    from rl_zoo3.utils import ALGOS

    return algo in ALGORITHMS and ALGORITHMS[algo].cls in getattr(ALGOS.get(algo), "__mro__", ())
