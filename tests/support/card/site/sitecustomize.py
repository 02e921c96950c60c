"""Python imports this as it starts. See `card_environment`."""

import functools
import os


def is_visible():
    return os.environ.get("CUDA_VISIBLE_DEVICES") != ""


if is_visible():
    import torch

    from tests.support.card import imitated_card

    opened = imitated_card(int(os.environ["IMITATED_CARD_BYTES"]))
    opened.__enter__()
    # CUDA reads the variable once, when it is first asked.
    torch.cuda.is_available = functools.cache(is_visible)
