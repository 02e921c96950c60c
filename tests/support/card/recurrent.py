"""cuDNN's recurrent layers: they want their weights in one block, and have no backward pass in eval mode."""

import warnings

import torch

from tests.support.card.state import is_on_card, storage_of

LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def flatten(weights):
    block = torch.cat([weight.flatten() for weight in weights])
    for weight, part in zip(weights, block.split([weight.numel() for weight in weights]), strict=True):
        weight.set_(part.view_as(weight))


def check(args, made):
    is_packed = args[1].dtype == torch.long if isinstance(args[1], torch.Tensor) else False
    weights, is_training = args[2 + is_packed], args[6 + is_packed]
    if not (is_on_card(args[0]) and torch.backends.cudnn.enabled):
        return
    if any(storage_of(weight) is not storage_of(weights[0]) for weight in weights):
        warnings.warn("RNN module weights are not part of single contiguous chunk of memory.", stacklevel=1)
    for output in made:
        if output.requires_grad and not is_training:
            output.register_hook(_refuse)


def _refuse(_):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")
