"""Adversarial attacks behind one interface: `build(name, eps=...)(model, x, y)`."""

from torchstress.attacks.adaptive import BPDA, EoT
from torchstress.attacks.autoattack import APGDCE, AutoAttack
from torchstress.attacks.base import Attack
from torchstress.attacks.blackbox.boundary import Boundary
from torchstress.attacks.blackbox.greedy import Greedy
from torchstress.attacks.blackbox.hop_skip_jump import HopSkipJump
from torchstress.attacks.blackbox.zeroth_order import ZOO
from torchstress.attacks.fast.attack import Fast
from torchstress.attacks.min_norm.attack import MinNorm
from torchstress.attacks.pgd import FGSM, PGD
from torchstress.attacks.problem import Problem, Search
from torchstress.attacks.registry import build
from torchstress.attacks.result import AttackResult
from torchstress.runtime.engine import Engine
from torchstress.tabular.constraints import Constraints
from torchstress.threats.norms import Norm

__all__ = [
    "APGDCE",
    "BPDA",
    "FGSM",
    "PGD",
    "ZOO",
    "Attack",
    "AttackResult",
    "AutoAttack",
    "Boundary",
    "Constraints",
    "Engine",
    "EoT",
    "Fast",
    "Greedy",
    "HopSkipJump",
    "MinNorm",
    "Norm",
    "Problem",
    "Search",
    "build",
]
