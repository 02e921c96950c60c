"""The task calls the model, and picks its part of the answer."""

import pytest
import torch
from torch import nn

import torchstress as ts
from torchstress.runtime.checks.model import ModelChecks
from torchstress.runtime.checks.rows import from_tensors
from torchstress.runtime.engine import Engine

pytestmark = pytest.mark.filterwarnings("ignore::torchstress.TorchstressWarning")


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.rand(6, 3, 8, 8)


def swept(model, x, y, **options):
    return ts.sweep(model, x, y, ["none"], [1], **options)


def test_a_torchvision_segmenter_is_scored_on_its_out(x):
    models = pytest.importorskip("torchvision.models.segmentation")
    model = models.lraspp_mobilenet_v3_large(weights_backbone=None).eval()
    assert float(swept(model, x, model(x)["out"].argmax(1), task="segmentation").metric("pixel_accuracy")) == 1


@pytest.mark.parametrize("attack", ["pgd", "fast"])
def test_a_dict_is_attacked_like_its_part(x, attack):
    net = nn.Softmax(1)
    y, options = net(x).argmax(1), {"task": "segmentation", "attack": attack, "eps": 0.1}
    plain, named = (swept(m, x, y, **options).metric("miou") for m in (net, lambda x: {"aux": -x, "out": net(x)}))
    assert float(named) == float(plain) < 1


def test_each_task_picks_its_own_part(x):
    def model(x):
        return {"logits": x.mean((2, 3)), "predicted_depth": x[:, 0], "embedding": x.flatten(1)}

    assert float(swept(model, x, x.mean((2, 3)).argmax(1)).accuracy) == 1
    assert float(swept(model, x, x[:, 0] + 2, task="regression").metric("mae")) == pytest.approx(2)
    with Engine(model).expect(ts.tasks.Embedding()) as engine:
        assert torch.equal(engine(x), x.flatten(1))
    assert float(swept(lambda x: {"mine": x.mean((2, 3)), "id": "a"}, x, x.mean((2, 3)).argmax(1)).accuracy) == 1


@pytest.mark.parametrize(
    ("task", "names"), [("classification", ["a", "b"]), ("embedding", ["embedding", "image_embeds"])]
)
def test_several_likely_parts_are_refused_by_name(x, task, names):
    y = None if task == "embedding" else torch.zeros(6, dtype=torch.long)
    with pytest.raises(ts.InputError, match=f"'{names[0]}', '{names[1]}'"):
        swept(lambda x: dict.fromkeys(names, x.flatten(1)), x, y, task=task)


@pytest.mark.parametrize("head", [nn.Linear(192, 1), nn.Sequential(nn.Linear(192, 3), nn.Softmax(1))])
def test_a_task_may_call_the_model_in_its_own_way(x, head):
    class Second(ts.tasks.Classification):
        def bind(self, model):
            return lambda x: model(x)["b"]

    net = nn.Sequential(nn.Flatten(), head)
    y = net(x).argmax(1) if net(x).shape[1] > 1 else (net(x)[:, 0] > 0).long()
    attack = ts.attacks.PGD(0.01, steps=3)
    named = attack(lambda x: {"a": x, "b": net(x)}, x, y, task=Second())
    assert named.clean_correct.all()
    assert torch.equal(named.x_adv, attack(net, x, y).x_adv)


def test_integers_pass_the_model_checks_as_integers(x):
    model, ids = nn.Sequential(nn.Embedding(400, 8), nn.Flatten(), nn.Linear(48, 3)), torch.randint(400, (3, 6))
    with Engine(model) as engine:
        seen, findings = ModelChecks().behaviour(engine, from_tensors(ids, model(ids).argmax(1)), 3)
        assert (findings, seen.x.dtype) == ([], torch.int64)
        torch.testing.assert_close(seen.outputs[:3], model(ids))
        with pytest.raises(ts.InputError, match="int64, which have no gradient"):
            engine.gradient(ids, lambda outputs, rows: (outputs[:, 0],))
