"""Where a card's arithmetic differs from a CPU's."""

from functools import cache

import torch

aten = torch.ops.aten
PRODUCTS = {aten.mm.default: 0, aten.bmm.default: 0, aten.addmm.default: 1, aten.baddbmm.default: 1}
"""Matrix products, and the place of the first factor."""
_DIVISIONS = {
    aten.div.Tensor: aten.mul.Tensor,
    aten.div.Scalar: aten.mul.Scalar,
    aten.div_.Tensor: aten.mul_.Tensor,
    aten.div_.Scalar: aten.mul_.Scalar,
}
OPERATORS = {*PRODUCTS, *_DIVISIONS, aten.convolution.default, aten.convolution_backward.default}


def tf32(x):
    """Rounded to 10 bits of mantissa."""
    return (x.view(torch.int32) + 0x1000).bitwise_and_(~0x1FFF).view(torch.float32)


def as_on_a_card(op, args, kwargs):
    if op in _DIVISIONS and isinstance(args[1], int | float) and args[1] and _is_single_after_division(args[0]):
        inverse = torch.tensor(args[1], dtype=torch.float32).reciprocal().item()
        return _DIVISIONS[op](args[0], inverse)
    if op is aten.convolution.default and _convolves_in_tf32(args[1], groups=args[8]):
        x, weight = tf32(args[0]), tf32(args[1])
        if args[8] == 1:
            x, weight = _shuffled(x, 1, len(x)), _shuffled(weight, 0 if args[6] else 1, len(x))
        return op(x, weight, *args[2:])
    if op is aten.convolution_backward.default and _convolves_in_tf32(args[2], groups=args[9]):
        return op(*map(tf32, args[:3]), *args[3:])
    if op in PRODUCTS and args[0].dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        left, right = map(tf32, args[PRODUCTS[op] :])
        return op(*args[: PRODUCTS[op]], _shuffled(left, -1, len(left)), _shuffled(right, -2, len(left)), **kwargs)
    return op(*args, **kwargs)


def _is_single_after_division(x):
    return isinstance(x, torch.Tensor) and torch.result_type(x, 1.0) == torch.float32


def _convolves_in_tf32(weight, groups):
    is_depthwise, cudnn = groups > 1 and weight.shape[1] == 1, torch.backends.cudnn
    return weight.dtype == torch.float32 and not is_depthwise and cudnn.enabled and cudnn.conv.fp32_precision == "tf32"


def _shuffled(x, dim, batch_size):
    """Another batch size gets another kernel, which sums along `dim` in another order."""
    return torch.empty_like(x).index_copy_(dim, _order(x.shape[dim], batch_size), x)


@cache
def _order(terms, batch_size):
    return torch.randperm(terms, generator=torch.Generator().manual_seed(batch_size))
