from .config.spec import ShiftSpec as ShiftSpec
from .envs.building import RobustConfig as RobustConfig
from .envs.building import make_robust as make_robust
from .envs.wrappers import bind_actor as bind_actor
from .evaluation.run import evaluate as evaluate
from .sb3 import sb3_actor as sb3_actor
