"""Image encoders by name: each gives one vector for an image."""

from typing import Any

from torch import Tensor, nn

from torchstress.core.errors import InputError, require
from torchstress.loading.models.hubs import from_timm, from_torchvision, last_layer
from torchstress.loading.models.loaded import LoadedModel
from torchstress.loading.models.processors import with_processor
from torchstress.loading.weights import StateDict, load_weights


class Pooled(nn.Module):
    """A transformers model's embedding: that for matching with texts, else its pooled output, else its first token."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        output = getattr(self.model, "get_image_features", self.model)(pixel_values=x)
        if isinstance(output, Tensor):
            return output
        pooled = getattr(output, "pooler_output", None)
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)


def hf_encoder(name: str, state: StateDict | None) -> LoadedModel:
    transformers = require("transformers", "models")
    model: Any
    if state is not None:
        model = load_weights(transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(name)), state)
    else:
        model, info = transformers.AutoModel.from_pretrained(name, output_loading_info=True)
        missing = sorted(key for key in info["missing_keys"] if "num_batches_tracked" not in key)
        if untrained := [key for key in missing if not key.startswith("pooler.")]:
            raise InputError(f"hf:{name} has no trained {untrained[0]}, so it would guess. Name a trained encoder.")
        if missing:  # a classifier's checkpoint has none, and a random one would distort the cosines
            model.pooler = None
    if hasattr(model.config, "mask_ratio"):  # a masked autoencoder would drop most of each image
        model.config.mask_ratio = 0.0
    if hasattr(model, "text_model"):
        model.text_model = None
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    return LoadedModel(*with_processor(Pooled(model), processor, f"hf:{name}"))


def timm_encoder(name: str, state: StateDict | None) -> LoadedModel:
    loaded = from_timm(name, state)
    network: Any = loaded.model.model
    network.reset_classifier(0)
    return loaded


def torchvision_encoder(name: str, state: StateDict | None) -> LoadedModel:
    """The classifier, up to its last linear layer."""
    loaded = from_torchvision(name, state)
    if not isinstance(loaded.model.get_submodule(head := last_layer(loaded.model) or ""), nn.Linear):
        raise InputError(f"torchvision:{name} ends in no linear layer. Wrap its features in a file.py:factory.")
    loaded.model.set_submodule(head, nn.Identity())
    return loaded
