"""Replays a step of training as one CUDA graph, which spares the launch of each of its many small kernels."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch as th
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

# Compiling and lazy set-up must be over before a capture.
CALLS_BEFORE_CAPTURE = 2


def call_aside(call: Callable[[], Any]) -> Any:
    """On a stream of its own, as PyTorch asks of the calls before a capture."""
    side = th.cuda.Stream()
    side.wait_stream(th.cuda.current_stream())
    with th.cuda.stream(side):
        result = call()
    th.cuda.current_stream().wait_stream(side)
    return result


def capture(call: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    """What replays the call, and the tensors that a replay writes its result into. The capture itself computes nothing."""
    graph = th.cuda.CUDAGraph()
    with th.cuda.graph(graph):
        result = call()
    return graph.replay, result


class Step:
    """A function with its arguments, whose tensors stay at their addresses. Its result lasts until its next call."""

    def __init__(self, form: Any, inputs: list[Tensor], call: Callable[[], Any], owner: "Graphs") -> None:
        self.form, self.inputs, self.call, self.owner = form, inputs, call, owner
        self.n_calls = 0
        self.graph: tuple[Callable[[], None], Any] | None = None

    def __call__(self) -> Any:
        if not self.owner.captures:
            return self.call()
        self.n_calls += 1
        if self.n_calls <= CALLS_BEFORE_CAPTURE:
            return call_aside(self.call)
        try:
            self.graph = self.graph or capture(self.call)
        # A capture fails in whatever way the operation that it cannot record does.
        except Exception as error:
            self.owner.give_up(str(error).strip().partition("\n")[0] or type(error).__name__)
            return self.call()
        self.graph[0]()
        return self.graph[1]


class Graphs:
    """Keeps each kind of step for as long as only the values of its inputs change.

    :param captures: Whether they become graphs. Turns false if a capture fails.
    """

    def __init__(self, captures: bool) -> None:
        self.captures = captures
        self.kept: dict[Hashable, Step] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Graphs":
        return Graphs(self.captures)

    def give_up(self, cause: str) -> None:
        if self.captures:
            self.captures = False
            warnings.warn(f"The update cannot be captured as a CUDA graph, so it runs more slowly: {cause}", stacklevel=2)

    def bind(self, kind: Hashable, function: Callable[[Any, Any], Any], state: Any, inputs: Any) -> Step:
        """``function(state, inputs)``. Both are nested tuples and lists, of tensors and of anything else.

        :param state: Its tensors are used where they lie, and may be written into.
        :param inputs: Its tensors are copied into those of the step.
        """
        (lasting, state_tree), (leaves, tree) = tree_flatten(state), tree_flatten(inputs)
        form = (
            [(leaf.data_ptr(), leaf.shape) if isinstance(leaf, Tensor) else leaf for leaf in lasting],
            [leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves],
            (function, state_tree, tree),
        )
        step = self.kept.get(kind)
        if step is not None and step.form == form:
            th._foreach_copy_(step.inputs, [leaf for leaf in leaves if isinstance(leaf, Tensor)])
            return step
        leaves = [leaf.clone(memory_format=th.contiguous_format) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        own, tensors = tree_unflatten(leaves, tree), [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.kept[kind] = Step(form, tensors, lambda: function(state, own), self)
        return self.kept[kind]
