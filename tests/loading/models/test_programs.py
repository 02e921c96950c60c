"""An exported copy gives the verdicts of its original."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from torch import nn

import torchstress as ts
from tests.support import models
from tests.support.card import calls, imitated_card
from torchstress.cli import main
from torchstress.loading import load_model
from torchstress.runtime.fingerprint import fingerprint

MODEL, X, Y = models.classified(13)
ORIGINAL = f"{models.__file__}:small_cnn"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class BakedIn(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = MODEL

    def forward(self, x):
        return self.model(x).view(5, 10)


def onnx(path, **options):
    torch.onnx.export(MODEL, X[:5], path, input_names=["x"], dynamo=False, **options)


def free(dim):
    return lambda path: torch.export.save(torch.export.export(MODEL, (X[:5],), dynamic_shapes=[{0: dim}]), path)


EXPORTS = {
    "fixed.pt2": lambda path: torch.export.save(torch.export.export(MODEL, (X[:5],)), path),
    "bounded.pt2": free(torch.export.Dim("batch", min=3, max=6)),
    "scripted.pt": lambda path: torch.jit.script(MODEL).save(path),
    "traced.pt": lambda path: torch.jit.trace(BakedIn().eval(), X[:5]).save(path),
    "fixed.onnx": onnx,
    "free.onnx": lambda path: onnx(path, dynamic_axes={"x": {0: "batch"}}),
}


def measured(model):
    return ts.sweep(model, X, Y, ["noise"], [0, 0.5, 1], attack=ts.attacks.build("pgd", eps=0.02, steps=4))


@pytest.mark.parametrize("name", EXPORTS)
def test_an_exported_file_gives_the_verdicts_of_its_original(tmp_path, name):
    EXPORTS[name](tmp_path / name)
    model = load_model(tmp_path / name).model
    found, expected = measured(ts.WithGradientsOf(model, MODEL) if "onnx" in name else model), measured(MODEL)
    assert 0 < expected.accuracy[0, 1] < 1
    assert torch.equal(found.correct, expected.correct)


def test_a_module_that_was_exported_for_one_batch_size_is_taken_as_it_is():
    program, attack = torch.export.export(MODEL, (X[:5],)), ts.attacks.build("pgd", eps=0.01, steps=4)
    for model in (program, program.module()):
        assert torch.equal(attack(model, X, Y).robust, attack(MODEL, X, Y).robust)


def test_a_quantised_copy_is_attacked_through_its_original_and_judged_by_itself(tmp_path):
    EXPORTS["free.onnx"](tmp_path / "float.onnx")
    quantization.quantize_dynamic(tmp_path / "float.onnx", tmp_path / "int8.onnx", op_types_to_quantize=["MatMul"])
    copy = load_model(tmp_path / "int8.onnx").model
    found = ts.attacks.build("pgd", eps=0.05, steps=4, batch_size=1)(ts.WithGradientsOf(copy, MODEL), X, Y)
    assert torch.equal(found.logits, torch.cat([copy(x) for x in found.x_adv.split(1)]))
    assert not torch.allclose(found.logits, MODEL(found.x_adv), atol=1e-4)
    assert found.robust.sum() < found.clean_correct.sum() / 2


def test_onnx_on_the_command_line(tmp_path, capsys):
    onnx(tmp_path / "net.onnx")
    np.savez(tmp_path / "d.npz", x=X, y=Y)
    command = ["sweep", f"{tmp_path}/net.onnx", "--data", f"{tmp_path}/d.npz", "--transforms", "none", "--quiet"]
    command += ["--severities", "1", "--attack", "fgsm", "--eps", "0.01", "--out", f"{tmp_path}/out"]
    assert main([*command, "--original", ORIGINAL]) == 0
    expected = ts.attacks.build("fgsm", eps=0.01)(MODEL, X, Y).robust
    assert torch.equal(ts.load(tmp_path / "out").sweeps["net.onnx"].correct[0, 0], expected)
    assert main(command) == 2
    assert "--original" in capsys.readouterr().err


@pytest.fixture
def onnx_file(tmp_path):
    EXPORTS["free.onnx"](tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def plainly(model, **options):
    return ts.sweep(model, X, Y, ["noise"], [0, 1], **options)


@pytest.fixture
def sessions(monkeypatch):
    """ONNX Runtime as its GPU build, on which at most 4 rows fit. Yields the card's options of each call."""
    used = []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, options, providers):
            super().__init__(path, options, providers[-1:])
            self.on_card = dict(providers[:-1])

        def get_providers(self):
            return [*self.on_card, "CPUExecutionProvider"]

        def run(self, names, inputs):
            if len(inputs["x"]) > 4:
                raise Exception("[ONNXRuntimeError] : 6 : Failed to allocate memory for requested buffer of size 9")
            used.append(self.on_card.get("CUDAExecutionProvider"))
            return super().run(names, inputs)

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    return used


def test_the_cpu_build_of_onnx_runtime_does_not_claim_the_card(onnx_file):
    with imitated_card() as card:
        assert plainly(load_model(onnx_file).model).provenance["device_type"] == "cpu"
        assert card.peak == 0
        with pytest.raises(ts.InputError, match="onnxruntime-gpu"):
            plainly(load_model(onnx_file).model, device="cuda")


@pytest.mark.parametrize("device", [None, "cpu"])
def test_the_gpu_build_runs_on_the_device_of_the_run_and_gives_way_when_memory_runs_out(onnx_file, sessions, device):
    expected = plainly(MODEL)
    with imitated_card():
        found = plainly(load_model(onnx_file).model, device=device)
    assert torch.equal(found.predictions, expected.predictions)
    assert found.provenance["device_type"] == (device or "cuda")
    assert {options and options["device_id"] for options in sessions} == {None if device else 0}


def test_the_gpu_build_takes_the_card_of_its_rank(onnx_file, sessions, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    with imitated_card(), monkeypatch.context() as second:
        second.setattr(torch.cuda, "device_count", lambda: 2)
        second.setitem(calls._ON_CARD, "device", torch.device("cuda", 1))
        plainly(load_model(onnx_file).model)
    assert {options["device_id"] for options in sessions} == {1}


@pytest.mark.filterwarnings("error::torchstress.core.warning_log.CheckpointWarning")
def test_an_onnx_run_resumes(onnx_file, tmp_path):
    for _ in range(2):
        plainly(load_model(onnx_file).model, checkpoint_dir=tmp_path / "shards")
    assert len(list(tmp_path.glob("shards/*/*"))) == 1


class NamesItsDevice(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = MODEL

    def forward(self, x):
        return self.model(x.float().to(x.device).to(x)) + 0.01 * torch.arange(10, device=x.device)


def test_a_program_that_was_exported_on_the_cpu_runs_on_the_card_and_is_left_as_found():
    original = NamesItsDevice().eval()
    program = torch.export.export(original, (X[:5],)).module()
    before = fingerprint(program)
    with imitated_card():
        found, expected = plainly(program), plainly(original)
    assert found.provenance["device_type"] == "cuda"
    assert torch.equal(found.predictions, expected.predictions)
    assert fingerprint(program) == before
    assert torch.equal(program(X[:5]), original(X[:5]))


def test_a_checkpoint_is_not_taken_for_a_program(tmp_path):
    torch.save(MODEL, tmp_path / "whole.pt")
    with pytest.raises(ts.InputError, match="after --weights"):
        load_model(tmp_path / "whole.pt")
    (tmp_path / "cut.onnx").write_bytes(b"\x08\x07\x12")
    with pytest.raises(ts.InputError, match="Export it again"):
        load_model(tmp_path / "cut.onnx")


def test_dtype_on_the_command_line(tmp_path):
    np.savez(tmp_path / "d.npz", x=X, y=Y)
    grid = ["--attack", "none", "--severities", "0", "--quiet", "--out", f"{tmp_path}/out"]
    assert main(["sweep", ORIGINAL, "--dtype", "bfloat16", "--data", f"{tmp_path}/d.npz", *grid]) == 0
    (found,) = ts.load(tmp_path / "out").sweeps.values()
    expected = ts.sweep(models.small_cnn().bfloat16(), X, Y, None, [0])
    assert found.provenance["precision"] == "bfloat16"
    assert torch.equal(found.arrays["loss"], expected.arrays["loss"])
