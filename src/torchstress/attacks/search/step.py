"""One step of many searches at once."""

from torch import Tensor

from torchstress.runtime.engine import Engine

State = dict[str, Tensor]
"""Tensors whose first axis is the search. "step" counts the steps that each has taken, and "left" those to come."""
Rows = Tensor | slice
"""The indices of some samples, or `EVERY`."""
EVERY = slice(None)


class Method:
    """What a kind of search does around one call of the model.

    The searches of a batch may be at different steps. No method reads a value on the host or lets one search see
    another, and only `record` and `cancel` write to a tensor that they did not make.
    """

    takes_gradients: bool = True
    scores_last_point: bool = False
    """Whether the point that the last step reached gets a forward pass, for which `update` has no gradient."""
    looks_ahead: bool = False
    """Whether most steps change nothing but the counter, so that the next ones can be tried in the same call.

    `update` then marks the searches that a step has "moved".
    """

    def prepare(self, state: State) -> State:
        """The model's "input", and whatever else `update` needs again."""
        return {"input": state["point"]}

    def objective(self, state: State, outputs: Tensor) -> tuple[Tensor, ...]:
        """The value `[B]` to raise, then whatever else `update` needs of the outputs."""
        raise NotImplementedError

    def update(self, state: State, gradient: Tensor | None, scores: tuple[Tensor, ...]) -> State:
        """The entries of the state that change. "done" ends a search before its steps are used up."""
        raise NotImplementedError

    def priority(self, pool: State) -> Tensor:
        """Searches with a higher one get a slot first; it is 0 for finished ones. Long searches start early."""
        return pool["left"]

    def record(self, state: State, changes: State) -> None:
        """Note what a step found, for searches that share a sample. Slots with no steps "left" are padding."""

    def cancel(self, pool: State) -> None:
        """Set "left" to 0 for searches that have become needless."""


def step(engine: Engine, method: Method, state: State, *, gradients: bool = True) -> State:
    """The changes that one step makes to `state`, which stays as it is."""
    state, engine = state | method.prepare(state), engine.for_steps()
    x = state["input"]

    def objective(outputs: Tensor, rows: slice) -> tuple[Tensor, ...]:
        return method.objective(state if len(outputs) == len(x) else take(state, rows), outputs)

    gradient = None
    if gradients and method.takes_gradients:
        gradient, *scores = engine.gradient(x.clamp(*engine.inner_bounds) if engine.inner_bounds else x, objective)
    else:
        scores = list(engine.map(len(x), lambda rows: objective(engine(x[rows]), rows), x.shape[1:].numel()))
    changes = method.update(state, gradient, tuple(scores))
    return {"step": state["step"] + 1, **changes}


def rows_of(values: Tensor, rows: Rows) -> Tensor:
    """`values[rows]`, in a fraction of the time."""
    return values.index_select(0, rows) if isinstance(rows, Tensor) else values if rows is EVERY else values[rows]


def take(state: State, rows: Rows) -> State:
    return {name: rows_of(values, rows) for name, values in state.items()}
