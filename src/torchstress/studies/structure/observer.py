"""A model and a distance: what comes out, how far it has moved, and whether the answer changed."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchstress.core import checks, distances
from torchstress.core.distances.label_distances import AnswerDistance, EditDistance, OwnDistance
from torchstress.core.errors import InputError, unknown
from torchstress.core.outputs import unwrap_output
from torchstress.runtime import compat
from torchstress.runtime.engine import unwrap_model

AnyDistance = AnswerDistance | distances.Distance
_ON_TENSORS = {name: getattr(distances, name) for name in ("l1", "l2", "linf", "cosine", "kl")}
_ON_ANSWERS = {"flip": AnswerDistance, "edit": EditDistance, "word_edit": lambda: EditDistance("word")}


def as_distance(distance: Any) -> AnyDistance:
    """A name, a function of two batches of outputs, or an object with `distance(first, second)` on strings."""
    distance = "flip" if distance is distances.flip else distance
    if isinstance(distance, str):
        if (name := distance.lower()) in _ON_ANSWERS:
            return _ON_ANSWERS[name]()  # type: ignore[operator]
        if name not in _ON_TENSORS:
            raise unknown("distance", distance, [*_ON_TENSORS, *_ON_ANSWERS])
        return _ON_TENSORS[name]
    if isinstance(distance, type) or not (callable(distance) or hasattr(distance, "distance")):
        raise InputError(
            f"{distance!r} is not a distance. Pass a name, a function or an instance such as EditDistance()."
        )
    is_own = hasattr(distance, "distance") and not isinstance(distance, AnswerDistance)
    return OwnDistance(distance) if is_own else distance


def distance_name(distance: AnyDistance) -> str:
    if isinstance(distance, AnswerDistance):
        return distance.name
    return str(getattr(distance, "__name__", type(distance).__name__)).strip("<>")


def _are_class_indices(output: Tensor) -> bool:
    """Of more than two classes: between 0 and 1, any norm is the flip."""
    return not output.is_floating_point() and output.ndim == 1 and bool((output > 1).any())


class Observer(nn.Module):
    """Stands in for the model in an `Engine`. Answers that are text leave it as numbers."""

    def __init__(self, model: Any, distance: AnyDistance, layer: str | None, class_names: Sequence[str] | None) -> None:
        super().__init__()
        if not callable(model):
            raise InputError(f"The model is a {type(model).__name__}, which cannot be called. Pass an nn.Module.")
        self.model = unwrap_model(model)
        self.distance, self.layer = distance, layer
        self.answers = distance if isinstance(distance, AnswerDistance) else AnswerDistance()
        self.class_names = None if class_names is None else [str(name) for name in class_names]
        self._texts: dict[str, int] = {}
        self._classes: int | None = None
        self._captured: list[Tensor] = []
        self.needs_answer = False

    @property
    def on_answers(self) -> bool:
        return self.distance is self.answers

    def forward(self, x: Tensor) -> Any:
        self._captured.clear()
        output = self.model(x)
        if self.layer is not None and not self.needs_answer:
            return x.new_zeros(len(x))  # only the layer is read, so the model may return anything
        if isinstance(output, np.ndarray):
            output = output.tolist() if output.dtype.kind in "OU" else checks.as_tensor(output, "outputs").to(x.device)
        output = [output] if isinstance(output, str) else output
        if not isinstance(output, list | tuple) or not output or not all(isinstance(text, str) for text in output):
            return output
        if not self.on_answers and self.layer is None:
            raise InputError("The model returns text, which has no such distance. Use distance='edit' or 'flip'.")
        return torch.tensor([self._texts.setdefault(text, len(self._texts)) for text in output], device=x.device)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the chosen layer's output on every forward pass."""
        if self.layer is None:
            yield
            return
        inner = compat.original(self.model)
        layers = dict(inner.named_modules(remove_duplicate=False)) if isinstance(inner, nn.Module) else {}
        if self.layer not in layers:
            if not layers:
                raise InputError("Only an nn.Module has named layers. Pass the module itself, or leave layer out.")
            raise unknown("layer", self.layer, filter(None, layers))

        if isinstance(layers[self.layer], torch.jit.ScriptModule):
            raise InputError("The layers of a TorchScript model cannot be watched. Pass it as it was before scripting.")

        def keep(module: nn.Module, inputs: Any, output: Any) -> None:
            self._captured.append(unwrap_output(output).clone())  # the next layer may work in place

        with layers[self.layer].register_forward_hook(keep):
            yield

    def features(self, output: Tensor) -> Tensor:
        """What a tensor distance compares, for the forward pass that has just given `output`."""
        if self.layer is not None:
            shapes = [list(captured.shape) for captured in self._captured]
            if len(shapes) != 1 or shapes[0][:1] != [len(output)]:
                raise InputError(
                    f"For {len(output)} samples, layer {self.layer!r} gave outputs of shapes {shapes}. "
                    "Choose a layer that runs once per pass and has the batch on its first axis."
                )
            output = self._captured.pop()
        elif self.distance in _ON_TENSORS.values() and _are_class_indices(output):
            raise InputError(
                f"The model returns class indices, whose {distance_name(self.distance)} distance means nothing. "
                "Use distance='flip'; if they are quantities, return them as floats."
            )
        return output if output.dtype == torch.float64 else output.float()

    def check_features(self, features: Tensor) -> None:
        """Refuse clean outputs on which the distance would give a wrong number."""
        if self.distance is not distances.kl:
            return
        if features.ndim < 2 or features.shape[1] < 2:
            raise InputError(f"'kl' takes logits [N, classes], not shape {list(features.shape)}. Use 'l2'.")
        if features.ndim == 2 and checks.are_probabilities(features):
            raise InputError("'kl' takes logits, but the outputs are probabilities. Remove the final softmax.")

    def decide(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """The answer of each row, and whether it has one. An output that is no decision gives zeros."""
        if output.ndim == 1 and not output.is_floating_point():
            return output.long(), torch.ones_like(output, dtype=torch.bool)
        if output.ndim == 2 and output.shape[1] > 1 and output.is_floating_point():
            self._classes = output.shape[1]
            return output.argmax(1), checks.usable_logits(output)
        if self.needs_answer:
            raise InputError(
                f"The model returned {output.dtype} of shape {list(output.shape)}, which is not an answer. Return "
                "scores [N, classes], class indices [N] or a list of strings. For a single binary logit z, "
                "return torch.cat([torch.zeros_like(z), z], dim=1); to compare other outputs, use distance='l2'."
            )
        return output.new_zeros(len(output), dtype=torch.long), output.new_ones(len(output), dtype=torch.bool)

    def names(self, ids: Sequence[int]) -> list[str]:
        table = list(self._texts) if self._texts else self.class_names
        if table is None:
            return [str(index) for index in ids]
        classes = len(table) if self._texts or self._classes is None else self._classes
        if classes != len(table) or not all(0 <= index < classes for index in ids):
            seen = self._classes or max(ids) + 1
            raise InputError(f"There are {len(table)} class names, but the model has {seen} classes. Name each once.")
        return [table[index] for index in ids]

    def lasting(self, output: Tensor) -> Tensor:
        """`output` in a form that is the same in any run: text is numbered in the order in which it is met."""
        if not self._texts:
            return output
        return torch.tensor([list(hashlib.sha256(text.encode()).digest()) for text in self.names(output.tolist())])

    def identities(self, ids: Tensor, known: dict[str, int]) -> Tensor:
        """`ids` renumbered by their place in `known`, so that answers which differ only in spelling are equal."""
        distinct, where = ids.cpu().unique(return_inverse=True)
        names = map(self.answers.canonical, self.names(distinct.tolist()))
        return torch.tensor([known.setdefault(name, len(known)) for name in names])[where]

    def answer_distances(self, reference: Tensor, perturbed: Tensor) -> Tensor:
        """The distance of each pair of answers, worked out once per distinct pair."""
        pairs = torch.stack(torch.broadcast_tensors(reference.cpu(), perturbed.cpu())).reshape(2, -1)
        distinct, where = pairs.unique(dim=1, return_inverse=True)
        first, second = (self.names(side) for side in distinct.tolist())
        values = [self.answers.distance(*pair) for pair in zip(first, second, strict=True)]
        return torch.tensor(values, dtype=torch.float64)[where].reshape(perturbed.shape)

    def label_names(self, labels: Sequence[int | str]) -> list[str]:
        """Labels in the form of canonical answers."""
        classes = self._classes if self.class_names is None else len(self.class_names)
        if isinstance(labels[0], int) and classes is not None:
            checks.check_label_range(torch.tensor(labels), classes)
        named = [self.class_names[y] if isinstance(y, int) and self.class_names else y for y in labels]
        names = [self.answers.canonical(name) for name in named]
        if self._classes is not None:
            known = [self.answers.canonical(name) for name in self.names(range(self._classes))]
            if (stray := min(set(names) - set(known), default=None)) is not None:
                if self.class_names is not None:
                    raise unknown("label", stray, self.class_names)
                raise InputError(f"The label {stray!r} is a name, but the model returns scores. Pass class_names.")
        return names
