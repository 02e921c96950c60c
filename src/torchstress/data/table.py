"""A table: a frame, an array or a sparse matrix, with labels of any type, for any classifier."""

from functools import cached_property
from typing import Any, Self

from torchstress.core import checks
from torchstress.core.errors import InputError
from torchstress.data.base import Attacker, Data
from torchstress.runtime.samples import Samples
from torchstress.tabular.adapter import opened
from torchstress.tabular.encoding import encode
from torchstress.threats.threat import Threat


class Tabular(Data):
    """Its class indices and its threat model are known once it has a model."""

    kind = "table"
    on_table = True

    def _threat(self, attack: Attacker) -> Threat:
        return attack.threat

    @cached_property
    def samples(self) -> Samples:
        return Samples(encode(self._x)[0], labelled=False, prepare=checks.as_images if self._are_images else None)

    def for_model(self, model: Any, **settings: Any) -> Self:
        if self.normalization is not None:
            raise InputError("normalized_with takes images, a torch model and class indices. Leave it out for a table.")
        attack = self._attack
        classes = None if attack is None else attack.classes
        # Without labels, the model's own classes are those that a row can have.
        possible = getattr(getattr(model, "__self__", model), "classes_", [0]) if classes is None else classes
        labels = list(possible) if self.is_unlabelled else ()
        with opened(model, self._x, self._y, labels=labels, classes=classes, **settings) as table:
            data = self._with(model=table.model, table=table, samples=Samples(table.x, table.y))
        if self.is_unlabelled:
            data._inputs_digest = data._digest(lambda x: None)
        if attack is not None:
            threat = attack.threat
            data.threat = table.threat(threat.ball, attack.constraints, threat.bounds, stated=attack.bounds_stated)
            table.model.give(attack.needs, attack.name)
        return data

    def metadata(self) -> dict[str, Any]:
        assert self.table is not None
        return super().metadata() | {"class_names": [str(name) for name in self.table.model.classes]}
