import pytest
import torch

from tests.support.counting import counting_searches
from tests.support.fake_device import fake_device
from tests.support.models import Calls, classified
from torchstress.attacks import PGD, Fast, Problem
from torchstress.attacks.blackbox.square import Windows
from torchstress.attacks.fast.queue import Queue
from torchstress.attacks.fast.schedule import SCHEDULES
from torchstress.attacks.fast.trajectories import Trajectories
from torchstress.attacks.search.batching import Batching, fixed_sizes, use_batching
from torchstress.attacks.search.graphs import StepGraphs
from torchstress.attacks.search.runner import Runner, run
from torchstress.attacks.search.step import Method, step
from torchstress.core.threat import Threat
from torchstress.runtime.engine import Engine

pytestmark = pytest.mark.filterwarnings("ignore::torchstress.TorchstressWarning")
ATTACKS = [(Fast, "Linf", 0.02), (Fast, "L2", 0.3), (PGD, "Linf", 0.02)]


class Count(Method):
    """Adds 1 to its point until that reaches its goal."""

    takes_gradients = False

    def objective(self, state, outputs):
        return (outputs[:, 0],)

    def update(self, state, gradient, scores):
        return {"point": state["point"] + 1, "done": scores[0] + 1 >= state["goal"]}


def in_double(n):
    """So that no verdict hangs on how a batch size rounds."""
    model, x, y = classified(n)
    return model.double(), x.double(), y


@pytest.mark.parametrize("fixed", [False, True])
def test_each_search_takes_its_own_steps_and_a_finished_slot_is_refilled(fixed):
    goal = torch.randint(1, 30, (200,), generator=torch.Generator().manual_seed(0))
    model = torch.nn.Identity()
    with use_batching(Batching(fixed)), Calls(model) as calls:
        state = run(Engine(model, batch_size=16), Count(), {"point": torch.zeros(200, 1), "goal": goal}, 20)
    assert torch.equal(state["step"], goal.clamp_max(20))
    assert torch.equal(state["point"][:, 0].long(), goal.clamp_max(20))
    assert torch.equal(state["done"], goal <= 20)
    assert len(calls.sizes) < 1.1 * goal.clamp_max(20).sum() / 16
    assert set(calls.sizes) <= {16, 8} or not fixed


@pytest.mark.parametrize("largest", [1, 7, 8, 50, 256, 4096])
def test_there_are_at_most_six_sizes_and_all_fit(largest):
    sizes = fixed_sizes(largest)
    assert len(sizes) <= 6
    assert (sizes[0], sizes[-1]) == (largest, min(8, largest))


@pytest.mark.parametrize(("kind", "norm", "eps"), ATTACKS)
def test_a_gpus_schedule_gives_the_same_examples_in_few_shapes_with_few_waits(kind, norm, eps):
    model, x, y = in_double(64)
    attack = kind(eps, norm=norm, batch_size=16)
    expected = attack(model, x, y)
    with use_batching(Batching(fixed=True)), counting_searches(model, kind) as cost:
        out = attack(model, x, y)
    assert 0 < expected.robust.sum() < len(x)
    torch.testing.assert_close(out.x_adv, expected.x_adv)
    assert sum(calls for size, calls in cost.sizes.items() if size not in (16, 8)) <= (kind is PGD)  # its last points
    assert cost.waits * 3 < cost.calls


def small_problem(device, norm):
    x, weight = torch.empty(4, 6, device=device), torch.empty(6, 3, device=device)
    rows = torch.arange(4, device=device)
    engine = Engine(lambda rows: rows @ weight, default_device=device)
    return engine, Problem(x, rows, torch.empty(4, device=device), rows, x @ weight, threat=Threat(norm)), rows


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_steps_refills_and_choices_stay_on_the_device(norm, monkeypatch):
    with fake_device() as device:
        engine, problem, rows = small_problem(device, norm)
        # The tables of rules go to the device once, before the loop.
        monkeypatch.setattr(torch.Tensor, "new_tensor", lambda like, table: like.new_empty(len(table), len(table[0])))
        queue = Queue(engine, Trajectories(problem, SCHEDULES[norm], 1.0))
        monkeypatch.undo()
        samples, chosen, targets, _ = queue._choose(queue._runner.running())
        queue._runner.add(queue._begin(samples, chosen, targets, 3, 2))
        queue._runner.advance(3, 2)
        state = {"row": rows, "key": rows, "step": rows, "left": rows, "point": problem.x, "margin": problem.eps}
        Runner(engine, Windows(problem, Threat(norm), 5, (0.4, 0.1)), state, 6).advance(4, 3)
    assert (engine.passes.forward, engine.passes.backward) == (8 * 5, 8 * 2)


def test_a_step_changes_nothing_that_it_is_given():
    model, x, y = classified(6)
    with Engine(model) as engine:
        rows = torch.arange(6)
        problem = Problem(x, y, torch.full((6,), 0.02), rows, engine.outputs(x))
        method = Trajectories(problem, SCHEDULES["Linf"], 1.0)
        state = method.begin(rows, rows * 0 - 1, x, rows, rows + 5, rows)
        before = {name: values.clone() for name, values in state.items()}
        first, second = step(engine, method, state), step(engine, method, state)
    torch.testing.assert_close(state, before, rtol=0, atol=0)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert torch.equal(method.samples.reached, method.samples.clean)


@pytest.fixture
def imitated_graphs(monkeypatch):
    """A replay writes into the tensors of the capture, and is unseen by Python, as on a card."""

    def capture(self, work):
        made = work() if work.__class__.__name__ == "partial" else None

        def replay():
            counted = vars(self.engine.passes).copy()
            for old, new in zip(made or (), work() or (), strict=True):
                for name in old:
                    old[name].copy_(new[name].clone())
            vars(self.engine.passes).update(counted)

        return made, replay

    monkeypatch.setattr(StepGraphs, "_warm_up", lambda self, work: None)
    monkeypatch.setattr(StepGraphs, "_capture", capture)


def attacked(model, x, y, **options):
    with Engine(model, batch_size=16) as engine:
        return Fast(0.02, **options).run(engine, x, y), engine.notes["search_step"]


def test_replayed_steps_give_the_eager_examples_and_are_counted(imitated_graphs):
    case = in_double(24)
    with use_batching(Batching(fixed=True)):
        expected, eager = attacked(*case)
    out, replayed = attacked(*case, cuda_graph=True)
    assert (eager, replayed) == ("eager", "CUDA graph")
    torch.testing.assert_close(out.x_adv, expected.x_adv)
    assert expected.passes.total <= out.passes.total < 1.5 * expected.passes.total


def test_a_replay_that_disagrees_is_not_used(imitated_graphs):
    model, x, y = in_double(8)
    _, how = attacked(lambda rows: model(rows + 0.01 * torch.randn_like(rows)), x, y, cuda_graph=True)
    assert how == "eager (a replayed step differs from an eager one)"


def test_without_a_card_steps_run_eagerly():
    out, how = attacked(*in_double(8), cuda_graph=True)
    assert how == "eager (the device is cpu)"
    assert torch.equal(out.robust, attacked(*in_double(8))[0].robust)


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"precision": "bfloat16", "channels_last": True}])
def test_a_cuda_graph_agrees_with_eager_steps(options):
    model, x, y = classified(96)
    expected, _ = attacked(model.cuda(), x, y, **options)
    out, how = attacked(model, x, y, cuda_graph=True, **options)
    assert how == "CUDA graph"
    torch.testing.assert_close(out.x_adv, expected.x_adv)


@pytest.mark.cuda
def test_a_model_that_waits_for_the_card_runs_eagerly():
    model, x, y = classified(32)
    model.cuda().register_forward_pre_hook(lambda _, given: given[0].sum().item() and None)
    out, how = attacked(model, x, y, cuda_graph=True)
    assert how.startswith("eager (")
    assert torch.equal(out.robust, attacked(model, x, y)[0].robust)
