"""Shifts on what a reinforcement-learning policy sees and does, as Gymnasium wrappers. Needs the 'rl' extra."""

import lazy_loader

# Each name is imported on first use, so that a stored result opens without the extra.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
