"""The norms in which a perturbation is measured. Everywhere, rows are `[B, ...]` and `eps` is `[B]`."""

import math

import torch
from torch import Tensor

from torchstress.core import keys
from torchstress.core.checks import as_number
from torchstress.core.errors import InputError, unknown
from torchstress.core.rows import along, choose, scaled

Bounds = tuple[float, float] | None
_TINY = 1e-30


def clip(candidate: Tensor, bounds: Bounds) -> Tensor:
    return candidate if bounds is None else candidate.clamp(*bounds)


class Norm:
    """A norm and its ball. Pass an instance wherever `norm=` is taken.

    A subclass sets `name` and `default_eps`, and writes `size` and `direction`. No method may read a tensor's
    values on the host, or mix the rows. In every method `x` holds the clean samples `[B, ...]`, `eps` their radii
    `[B]`, and `bounds` is the range `(low, high)` of valid values, or None.
    """

    name: str = "norm"
    default_eps: float = 1.0
    """The radius that an attack takes when it is given none."""
    order: float = math.nan
    """The p of an Lp norm."""
    is_box: bool = False
    """Whether each value has a budget of its own, whatever the others spend."""
    is_sparse: bool = False
    """Whether the best perturbations change few values. Searches then step along the gradient itself and project."""
    counts: bool = False
    """Whether sizes are whole numbers, which do not depend on how far a value moves."""

    def size(self, delta: Tensor) -> Tensor:
        """The norm `[B]` of each perturbation in `delta` `[B, ...]`."""
        raise NotImplementedError

    def direction(self, gradient: Tensor) -> Tensor:
        """The steepest steps `[B, ...]` of size 1 for the loss's `gradient`; zero for a zero gradient."""
        raise NotImplementedError

    def project(self, x: Tensor, candidate: Tensor, eps: Tensor, bounds: Bounds) -> Tensor:
        """`candidate` `[B, ...]`, moved to within `eps` of `x` and into `bounds`. An allowed one stays unchanged.

        This default shrinks it to the ball and then clips it.
        """
        delta = candidate - x
        size = self.size(delta)
        return clip(choose(size > eps, x + delta * along(eps / size.clamp_min(_TINY), x), candidate), bounds)

    def random_offset(self, x: Tensor, key: Tensor) -> Tensor:
        """A perturbation of size at most 1 for each sample of `x`, decided by the integer `key` `[B]`."""
        radius = keys.uniform(keys.fold(key, "radius")) ** (1 / x.shape[1:].numel())
        draw = keys.normal(key, x.shape[1:])
        return draw * along(radius / self.size(draw), x)

    def random_point(self, x: Tensor, eps: Tensor, key: Tensor, bounds: Bounds) -> Tensor:
        """A start within `eps` of `x` and inside `bounds`, decided by the integer `key` `[B]`."""
        return self.project(x, x + self.random_offset(x, key) * along(eps, x), eps, bounds)

    def steepest_point(self, x: Tensor, gradient: Tensor, eps: Tensor, bounds: Bounds) -> Tensor:
        """Where a linear function with this `gradient` is highest, within `eps` of `x` and inside `bounds`.

        It is exact, except where an L2 step meets the bounds.
        """
        return clip(torch.addcmul(x, self.direction(self.free_gradient(gradient, x, bounds)), along(eps, x)), bounds)

    def reach(self, eps: Tensor) -> Tensor:
        """The most `[B]` that a single value can change within `eps`."""
        return eps

    @property
    def absolute(self) -> "Norm":
        """The norm that a search sees. It is another one where eps is relative to each row."""
        return self

    def unit(self, x: Tensor) -> Tensor:
        """The radius `[B]` in the `absolute` norm that an eps of 1 stands for, on each sample of `x`."""
        return x.new_ones(len(x))

    def round_eps(self, eps: float) -> float:
        """The largest radius up to `eps` that this norm takes, as L0 takes whole numbers only."""
        return eps

    def free_gradient(self, gradient: Tensor, point: Tensor, bounds: Bounds) -> Tensor:
        """`gradient` without its push against `bounds` at `point`, which would use up length that clipping drops."""
        if bounds is None or self.is_box:
            return gradient
        return gradient.masked_fill(torch.where(gradient < 0, point <= bounds[0], point >= bounds[1]), 0)

    def check_eps(self, largest: float, bounds: Bounds) -> None:
        """Refuse a `largest` radius that cannot have been meant for inputs within `bounds`."""

    def __repr__(self) -> str:
        return self.name


class LinfNorm(Norm):
    """The largest change of any value."""

    name = "Linf"
    order = math.inf
    default_eps = 8 / 255
    is_box = True

    def size(self, delta: Tensor) -> Tensor:
        return delta.flatten(1).abs().amax(1)

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, x: Tensor, candidate: Tensor, eps: Tensor, bounds: Bounds) -> Tensor:
        radius = along(eps, x)
        return clip(candidate.clamp(x - radius, x + radius), bounds)

    def random_offset(self, x: Tensor, key: Tensor) -> Tensor:
        return keys.uniform(key, x.shape[1:]).mul_(2).sub_(1)

    def check_eps(self, largest: float, bounds: Bounds) -> None:
        if bounds is not None and largest > bounds[1] - bounds[0]:
            raise InputError(
                f"eps is {largest:g}, more than the inputs' whole range {list(bounds)}. Did you mean {largest:g}/255?"
            )


class L2Norm(Norm):
    """The Euclidean length of the change."""

    name = "L2"
    order = 2
    default_eps = 0.5

    def size(self, delta: Tensor) -> Tensor:
        return torch.linalg.vector_norm(delta.flatten(1), dim=1)

    def direction(self, gradient: Tensor) -> Tensor:
        gradient = scaled(gradient)  # or tiny gradients would underflow when squared
        return gradient / along(self.size(gradient).clamp_min(_TINY), gradient)


class SNR(L2Norm):
    """A budget as a signal-to-noise ratio: an L2 ball whose radius is a fraction of each clip's own L2 norm.

    That fraction is the eps, 10^(-dB / 20), so that it grows with the perturbation and is 0 for none.

    Args:
        db: The lowest ratio allowed, in decibels. It sets the eps that an attack takes when it is given none.

    Examples:
        >>> SNR(40).default_eps
        0.01
    """

    name = "SNR"

    def __init__(self, db: float = 30.0) -> None:
        self.default_eps = 10 ** (-as_number(db, "db", 0, 200) / 20)

    @property
    def absolute(self) -> Norm:
        return NORMS["L2"]

    def unit(self, x: Tensor) -> Tensor:
        return self.size(x)

    def check_eps(self, largest: float, bounds: Bounds) -> None:
        if largest > 2:
            raise InputError(
                f"eps is {largest:g} times the signal's amplitude. For {largest:g} dB, pass "
                f"norm=torchstress.audio.SNR({largest:g}) and no eps."
            )


class L1Norm(Norm):
    """The sum of all changes. Projection and steepest point are those of l1-APGD (Croce and Hein, 2021)."""

    name = "L1"
    order = 1
    default_eps = 12.0
    is_sparse = True

    def size(self, delta: Tensor) -> Tensor:
        return delta.flatten(1).abs().sum(1)

    def direction(self, gradient: Tensor) -> Tensor:
        flat = gradient.flatten(1)
        top = flat.abs().argmax(1, keepdim=True)
        return torch.zeros_like(flat).scatter(1, top, flat.gather(1, top).sign()).reshape(gradient.shape)

    def project(self, x: Tensor, candidate: Tensor, eps: Tensor, bounds: Bounds) -> Tensor:
        """The nearest allowed point: every change shrinks by the same amount, and is then clipped."""
        clipped = clip(candidate, bounds)
        wanted, room = (candidate - x).flatten(1).abs(), (clipped - x).flatten(1).abs()
        # As the amount falls, each value starts to move at `wanted`, and meets its bound at `wanted - room`.
        marks, order = torch.cat([wanted, wanted - room], 1).sort(dim=1, descending=True)
        moving = torch.where(order < wanted.shape[1], 1, -1).cumsum(1)[:, :-1]
        spent = torch.nn.functional.pad((moving * -marks.diff(dim=1)).cumsum(1), (1, 0))
        last = (spent[:, :-1] <= eps[:, None]).sum(1, keepdim=True).clamp_min(1) - 1
        amount = marks.gather(1, last) - (eps[:, None] - spent.gather(1, last)) / moving.gather(1, last).clamp_min(1)
        change = (wanted - amount).clamp_min(0).minimum(room)
        # The amount's rounding error counts once for every value that moves.
        change = change * (eps / change.sum(1).clamp_min(_TINY)).clamp_max(1)[:, None]
        shrunk = clip(x + change.reshape(x.shape).copysign(candidate - x), bounds)
        return choose(room.sum(1) > eps, shrunk, clipped)

    def steepest_point(self, x: Tensor, gradient: Tensor, eps: Tensor, bounds: Bounds) -> Tensor:
        room = (clip(x + gradient.sign() * along(eps, x), bounds) - x).flatten(1).abs()
        order = gradient.flatten(1).abs().argsort(dim=1, descending=True, stable=True)
        room = room.gather(1, order)
        taken = (eps[:, None] - (room.cumsum(1) - room)).clamp_min(0).minimum(room)
        return clip(x + torch.zeros_like(room).scatter(1, order, taken).reshape(x.shape) * gradient.sign(), bounds)

    def random_offset(self, x: Tensor, key: Tensor) -> Tensor:
        radius = keys.uniform(keys.fold(key, "radius")) ** (1 / x.shape[1:].numel())
        draw = keys.uniform(key, x.shape[1:]).mul_(2).sub_(1)
        laplace = draw.abs().log_().copysign_(draw)
        return laplace * along(radius / self.size(laplace), x)


class L0Norm(Norm):
    """How many pixels of an image `[B, C, H, W]` change, in any channel and by any amount; in other rows, values.

    With `single_values`, named "L0-values", each channel of a pixel counts.
    """

    name = "L0"
    order = 0
    default_eps = 10.0
    is_sparse = counts = True

    def __init__(self, *, single_values: bool = False) -> None:
        self.single_values = single_values
        self.name = "L0-values" if single_values else "L0"

    def pixels(self, rows: Tensor) -> Tensor:
        """`[B, channels, places]`: the values that count as one share a place."""
        return rows.flatten(2) if rows.ndim > 3 and not self.single_values else rows.flatten(1)[:, None]

    def size(self, delta: Tensor) -> Tensor:
        return (self.pixels(delta) != 0).any(1).sum(1).to(delta.dtype)

    def direction(self, gradient: Tensor) -> Tensor:
        """The gradient's signs at the pixel where it is largest."""
        gain = self.pixels(gradient).abs().sum(1)
        return gradient.sign() * self._top(gain, torch.ones_like(gain[:, 0]), gradient)

    def project(self, x: Tensor, candidate: Tensor, eps: Tensor, bounds: Bounds) -> Tensor:
        """The nearest allowed point: it keeps the pixels whose clipped change brings it closest."""
        clipped = clip(candidate, bounds)
        change, wanted = self.pixels(clipped - x), self.pixels(candidate - x)
        gain = (change * (2 * wanted - change)).sum(1).masked_fill((change == 0).all(1), -torch.inf)
        return torch.where(self._top(gain, eps, x), clipped, x)

    def steepest_point(self, x: Tensor, gradient: Tensor, eps: Tensor, bounds: Bounds) -> Tensor:
        """Without bounds there is no such point, and each value moves by 1."""
        far = clip(x + gradient.sign() * (1.0 if bounds is None else 2 * (bounds[1] - bounds[0])), bounds)
        return torch.where(self._top(self.pixels((far - x) * gradient).sum(1), eps, x), far, x)

    def random_offset(self, x: Tensor, key: Tensor) -> Tensor:
        return self.random_point(torch.zeros_like(x), x.new_ones(len(x)), key, None)

    def random_point(self, x: Tensor, eps: Tensor, key: Tensor, bounds: Bounds) -> Tensor:
        """`eps` random pixels take random values."""
        draw = keys.uniform(key, x.shape[1:]).to(x.dtype)
        values = x + 2 * draw - 1 if bounds is None else clip(bounds[0] + draw * (bounds[1] - bounds[0]), bounds)
        places = keys.uniform(keys.fold(key, "places"), self.pixels(x).shape[2:])
        return torch.where(self._top(places, eps, x), values, x)

    def reach(self, eps: Tensor) -> Tensor:
        return torch.zeros_like(eps).masked_fill(eps >= 1, torch.inf)

    def round_eps(self, eps: float) -> float:
        return float(math.floor(eps + 1e-9))  # 0.29 of 100 pixels is 29

    def _top(self, gain: Tensor, count: Tensor, like: Tensor) -> Tensor:
        """A mask in the shape of `like`, of the `count` `[B]` places of highest `gain` `[B, places]`."""
        order = gain.argsort(dim=1, descending=True, stable=True)
        first = torch.arange(1, gain.shape[1] + 1, device=gain.device) <= count[:, None]
        return (
            torch.zeros_like(first).scatter(1, order, first)[:, None].expand_as(self.pixels(like)).reshape(like.shape)
        )


NORMS = {norm.name: norm for norm in (LinfNorm(), L2Norm(), L1Norm(), L0Norm(), L0Norm(single_values=True))}


def as_norm(norm: str | Norm) -> Norm:
    """The norm of that name, in any case and with or without its "L", or the instance itself."""
    if isinstance(norm, Norm):
        return norm
    if str(norm).upper() == SNR.name:
        return SNR()
    for name, known in NORMS.items():
        if str(norm).lower() in (name.lower(), name[1:].lower()):
            return known
    raise unknown("norm", norm, [*NORMS, SNR.name])
