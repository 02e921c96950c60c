"""Segmenters and depth models by name."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from torchstress.core.errors import InputError, require
from torchstress.loading.images import Preprocess
from torchstress.loading.models.hugging_face import from_hugging_face, pretrained
from torchstress.loading.models.loaded import LoadedModel
from torchstress.loading.models.processors import with_processor
from torchstress.loading.normalized import Normalized
from torchstress.loading.weights import StateDict, load_weights


class OneOutput(nn.Module):
    """One of a model's named outputs."""

    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self.model, self.name = model, name

    def forward(self, x: Tensor) -> Any:
        return self.model(x)[self.name]


def torchvision_segmenter(name: str, state: StateDict | None) -> LoadedModel:
    models = require("torchvision.models", "models")
    name, _, version = name.partition(".")
    if name not in (known := models.list_models(models.segmentation)):
        raise InputError(f"torchvision:{name} is not a segmenter. Name one of {', '.join(known)}.")
    published = models.get_model_weights(name)[version.upper() or "DEFAULT"]
    classes = tuple(published.meta["categories"])
    model: Any
    if state is None:
        model = models.get_model(name, weights=published)
    else:
        count = _last_size(state, "classifier.") or len(classes)
        extra = {"aux_loss": True} if _last_size(state, "aux_classifier.") else {}
        model = load_weights(models.get_model(name, weights_backbone=None, num_classes=count, **extra), state)
        classes = classes if count == len(classes) else ()
    model.aux_classifier = None  # only training reads it
    recipe = published.transforms()
    preprocess = Preprocess(recipe.resize_size[0], interpolation=recipe.interpolation.value)
    return LoadedModel(Normalized(OneOutput(model, "out"), recipe.mean, recipe.std), preprocess, classes or None)


def _last_size(state: StateDict, head: str) -> int:
    """The rows of the final convolution of `head`."""
    ends = (f".{head}4.weight", f".{head}high_classifier.weight")
    return next((len(value) for key, value in state.items() if f".{key}".endswith(ends)), 0)


def hf_segmenter(name: str, state: StateDict | None) -> LoadedModel:
    transformers = require("transformers", "models")
    config = transformers.AutoConfig.from_pretrained(name)
    if type(config) not in transformers.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING:
        raise InputError(
            f"hf:{name} is a {config.model_type}, which gives no logits for each pixel. Name a semantic segmenter such "
            "as SegFormer, or wrap it in a file.py:factory that returns [N, classes, H, W]."
        )
    model = hf_model(transformers.AutoModelForSemanticSegmentation, name, state, "segmenter")
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    classes = tuple(str(label) for _, label in sorted(config.id2label.items()))
    first_class = int(bool(getattr(processor, "do_reduce_labels", False)))
    return LoadedModel(*with_processor(model, processor, f"hf:{name}"), classes, first_class=first_class)


def hf_regressor(name: str, state: StateDict | None) -> LoadedModel:
    """A depth model, or else a model with a head like a classifier's."""
    transformers = require("transformers", "models")
    config = transformers.AutoConfig.from_pretrained(name)
    if not any(kind.endswith("DepthEstimation") for kind in config.architectures or ()):
        return replace(from_hugging_face(name, state), classes=None)
    if config.model_type in ("dpt", "depth_pro") or getattr(config, "depth_estimation_type", "") == "relative":
        raise InputError(
            f"hf:{name} gives depth only up to a scale, so its errors against a depth map mean nothing. "
            "Name a model of metric depth, or wrap this one in a file.py:factory that gives the maps' units."
        )
    model = OneOutput(hf_model(transformers.AutoModelForDepthEstimation, name, state, "depth model"), "predicted_depth")
    return LoadedModel(*with_processor(model, transformers.AutoImageProcessor.from_pretrained(name), f"hf:{name}"))


def hf_model(auto: Any, name: str, state: StateDict | None, kind: str) -> Any:
    if state is None:
        return pretrained(auto, name, f"hf:{name}", f"Name a trained {kind}.")
    return load_weights(auto.from_config(require("transformers", "models").AutoConfig.from_pretrained(name)), state)
