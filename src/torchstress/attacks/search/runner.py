"""Runs any number of searches through full batches."""

import torch
from torch import Tensor

from torchstress.attacks.search.batching import LARGEST_BATCH, Burst, Counts, Planner, batching_for
from torchstress.attacks.search.step import Method, State, step, take
from torchstress.runtime.engine import Engine


class Runner:
    """A pool of searches on the device. Each step fills the batch's slots with those of highest priority.

    So a search that ends gives up its slot at once, with no word from the host. The pool's last entry takes
    the writes of padding.
    """

    def __init__(self, engine: Engine, method: Method, searches: State, row_elements: int, capacity: int = 0) -> None:
        self.engine, self.method, self.row_elements = engine, method, row_elements
        count, device = len(searches["left"]), searches["left"].device
        self.planner = _planner(engine, device, row_elements)
        self.capacity = max(count, capacity)
        # Padding needs entries too. Each begins as a copy of a real search, so that the model sees valid input.
        entries = torch.arange(max(self.capacity, self.size(self.capacity)) + 1, device=device)
        self.pool = take(searches, entries.clamp_max(count - 1))
        self.pool["left"][count:].zero_()
        self.gradients = True

    def running(self) -> Tensor:
        """The mask of the pool's entries that have steps left."""
        return self.pool["left"][:-1] > 0

    def size(self, running: int) -> int:
        """The rows of a batch for so many searches."""
        return self.planner.size(running, self.chunk_rows)

    @property
    def chunk_rows(self) -> int:
        """Searches without gradients keep to the same sizes, so that there are few in all."""
        return self.engine.chunk_rows(self.row_elements, grad=True)

    def look(self, *others: Tensor) -> tuple[Counts, list[int]]:
        """Wait for the device, and read the pool's counts together with the caller's."""
        left = self.pool["left"][:-1]
        running, most_left, all_left, *read = torch.stack(
            [left.count_nonzero(), left.amax(), left.sum(), *others]
        ).tolist()
        self.planner.learn(counts := Counts(running, most_left, all_left))
        return counts, read

    def add(self, searches: State) -> None:
        """Put `searches` in the place of finished ones, of which there must be enough."""
        places = first_true(~self.running(), len(searches["left"]))
        for name, values in searches.items():
            self.pool[name].index_copy_(0, places, values)

    def advance(self, counts: Counts) -> Burst:
        """Take a burst of steps. `counts` are those of the pool, with what was added since the last look."""
        burst = self.planner.plan(counts, self.chunk_rows, looks_ahead=self.method.looks_ahead)
        searches = burst.searches
        for _ in range(burst.steps):
            entries = self.method.priority(self.pool)[:-1].argsort(descending=True, stable=True)[:searches]
            state = take(self.pool, entries) if burst.ahead == 1 else self._coming_steps(entries, burst.ahead)
            self._commit(entries, state, step(self.engine, self.method, state, gradients=self.gradients), burst.ahead)
            if not self.planner.batching.fixed and not (searches := self.size(int(self.running().sum()))):
                break
        return burst

    def _commit(self, entries: Tensor, state: State, changes: State, ahead: int) -> None:
        changes["left"] = (state["left"] - 1).masked_fill_(changes["done"], 0)
        if ahead > 1:
            # A step is what it would have been in its turn, as long as none before it has moved the search.
            stops = changes["moved"].view(-1, ahead).clone()
            stops[:, -1].fill_(True)
            slots = stops.byte().argmax(1) + ahead * torch.arange(len(entries), device=entries.device)
            state, changes = take(state, slots), take(changes, slots)
        entries = entries.masked_fill(state["left"] == 0, len(self.pool["left"]) - 1)
        for name, values in self.pool.items():
            if name in changes:
                values.index_copy_(0, entries, changes[name])
        self.method.record(state, changes)
        self.method.cancel(self.pool)

    def _coming_steps(self, entries: Tensor, count: int) -> State:
        """Each search as it will stand at each of its next `count` steps, if none of them moves it."""
        slots = torch.arange(len(entries) * count, device=entries.device)
        state = take(self.pool, entries[slots // count])
        later = (slots % count).minimum(state["left"] - 1).clamp_min(0)
        return state | {"step": state["step"] + later, "left": state["left"] - later}


def _planner(engine: Engine, device: torch.device, row_elements: int) -> Planner:
    return Planner(batching_for(device), engine.call_rows(row_elements))


def run(
    engine: Engine, method: Method, state: State, steps: int, *, early_stop: bool = True, row_elements: int = 0
) -> State:
    """`state` after `steps` steps of each search, or after the step that made it "done".

    Without `early_stop` no search is done before the others, so the host never waits for the device.
    `row_elements` is the size of the model's input, where that is not the state's "point".
    """
    x = state["point"]
    count, row_elements = len(x), row_elements or x.shape[1:].numel()
    counter = torch.zeros(count, dtype=torch.long, device=x.device)
    state = {**state, "step": counter, "left": counter + steps, "done": counter.bool()}

    def stepped(state: State, *, gradients: bool) -> State:
        changes = step(engine, method, state, gradients=gradients)
        return {name: changes.get(name, values) for name, values in state.items()}

    # Searches that make up one batch need no pool until the first of them ends.
    ended = 0
    if not early_stop or _are_one_batch(engine, method, x.device, count, row_elements):
        while steps and not ended:
            state, steps = stepped(state, gradients=True), steps - 1
            ended = int(state["done"].sum()) if early_stop and (steps or method.scores_last_point) else 0
        if ended == count or not (ended or method.scores_last_point):
            return state
        if not ended:
            return stepped(state, gradients=False)
        state["left"] = ~state["done"] * steps
    runner = Runner(engine, method, state, row_elements)
    while (counts := runner.look()[0]).running:
        runner.advance(counts)
    if method.scores_last_point:
        runner.gradients = False
        runner.pool["left"][:count] = ~runner.pool["done"][:count]
        while (counts := runner.look()[0]).running:
            runner.advance(counts)
    return take(runner.pool, slice(count))


def _are_one_batch(engine: Engine, method: Method, device: torch.device, count: int, row_elements: int) -> bool:
    chunk_rows = engine.chunk_rows(row_elements, grad=True)
    if not batching_for(device).fixed:
        return count <= min(chunk_rows, LARGEST_BATCH)
    return not method.looks_ahead and _planner(engine, device, row_elements).size(count, chunk_rows) == count


def first_true(mask: Tensor, count: int) -> Tensor:
    """The places of the first `count` true entries. Unlike `nonzero`, this does not wait for the device."""
    return torch.searchsorted(mask.cumsum(0), torch.arange(1, count + 1, device=mask.device))
