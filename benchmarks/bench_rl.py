"""Steps per second of Hopper under attack: 32 environments in a vector against one at a time.

With the argument `returns`: the trained Hopper policies under noise and under attack at the same radius.
With `grids`: the same policies under other gravity and under late actions.
"""

import sys

import torch

from benchmarks.harness import DEVICE, print_machine, print_ratio, race_on_one_core
from tests.support.rl import HopperPolicy, mlp
from torchstress.rl import ShiftSpec, evaluate, make_robust

ENVS, STEPS = 32, 10


def stepping(shifts, actor, num_envs, steps):
    """A function that takes `steps` closed-loop steps, carrying on from its last call."""
    env = make_robust("Hopper-v5", shifts, seed=0, num_envs=num_envs)
    observation = env.reset()[0]

    def work():
        nonlocal observation
        for _ in range(steps):
            with torch.no_grad():
                action = actor(torch.as_tensor(observation, dtype=torch.float32, device=DEVICE)).cpu().numpy()
            observation, _, terminated, truncated, _ = env.step(action)
            if num_envs is None and (terminated or truncated):
                observation = env.reset()[0]

    return work


def speed():
    actor = mlp(11, 3, width=64).to(DEVICE)
    attack = [ShiftSpec("observation", "adversarial", {"actor": actor})]
    contenders = {
        "single": stepping(attack, actor, None, ENVS * STEPS // 4),
        "vector": stepping(attack, actor, ENVS, STEPS),
        "unshifted": stepping([], actor, ENVS, STEPS),
    }
    seconds = race_on_one_core(contenders, rounds=5)
    rate = {name: ENVS * STEPS / (4 if name == "single" else 1) / time for name, time in seconds.items()}
    detail = f"{rate['vector']:,.0f} against {rate['single']:,.0f} steps/s"
    label = f"{ENVS} attacked environments, against one at a time"
    print_ratio(label, rate["vector"] / rate["single"], at_least=8, detail=detail)
    detail = f"{rate['unshifted']:,.0f} steps/s unshifted"
    print_ratio("time of that vector, against no shift", rate["unshifted"] / rate["vector"], detail=detail)


def returns():
    for name in ("ppo", "sa_ppo", "atla_ppo"):
        policy = HopperPolicy(name)
        # The budget that these policies were trained for: 0.075 on normalised observations.
        radius = 0.075 * policy.obs_std.numpy()
        conditions = {
            "uniform": ShiftSpec("observation", "uniform", {"low": -radius, "high": radius}),
            "attack": ShiftSpec("observation", "adversarial", {"eps": radius}),
        }
        print(evaluate(policy, {"env_id": "Hopper-v5", "episodes": 20, "conditions": conditions}, name=name), "\n")


def grids():
    gravity = ShiftSpec("dynamics", "scale", {"param": "gravity"})
    conditions = [
        {"name": "gravity", "shifts": [gravity], "factors": [0.6, 0.7, 0.8, 0.9, 1.1, 1.2, 1.3, 1.4]},
        {"name": "delay", "shifts": [ShiftSpec("latency", "fixed")], "eps": [1, 2, 4]},
    ]
    grid = {"env_id": "Hopper-v5", "episodes": 20, "seed": 10000, "conditions": conditions}
    for name in ("ppo", "sa_ppo", "atla_ppo"):
        print(evaluate(HopperPolicy(name), grid, name=name), "\n", flush=True)


if __name__ == "__main__":
    print_machine()
    {"speed": speed, "returns": returns, "grids": grids}[sys.argv[1] if sys.argv[1:] else "speed"]()
