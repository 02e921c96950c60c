import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import torchstress as ts
from tests.support import sound
from tests.support.sound import SR, OneAtATime, PitchBands, tone, tones
from torchstress import InputError, TorchstressWarning
from torchstress.audio import (
    AcousticTransform,
    CodaSemanticDistance,
    DecoderRobustnessIndex,
    EditDistance,
    make_acoustic_transform_suite,
)

ROOT = Path(__file__).parents[2]
CLIPS, BANDS = tones([800, 800, 640, 800, 1001, 640])
QUICK = {"sr": SR, "n_chains": 6, "thresholds": False}


def measure(decoder=None, clips=CLIPS, labels=None, index=None, **options):
    return (index or DecoderRobustnessIndex()).measure(decoder or PitchBands(), clips, labels, **QUICK | options)


def formula(omega):
    return 0.5 * np.mean(omega) + 0.3 * np.percentile(omega, 75) + 0.2 * np.percentile(omega, 95)


@pytest.fixture(scope="module")
def result():
    return measure(labels=BANDS, thresholds=True, n_points=6)


def test_every_figure_equals_a_plain_loop_over_clips(result):
    decoder, suite, clips = OneAtATime(PitchBands()), make_acoustic_transform_suite(), [c.numpy() for c in CLIPS]

    def omegas(perturb):
        return [0.75 * (decoder.classify(perturb(clip, SR), SR) != decoder.classify(clip, SR)) for clip in clips]

    sweeps = np.array([[omegas(t.at_intensity(a)) for a in (0.3, 0.6, 1.0)] for t in suite])
    chains = ts.TransformChain.generate_chains(suite, n_chains=6)
    chained = np.array([omegas(chain) for chain in chains])
    assert sweeps.any()
    assert chained.any()
    np.testing.assert_array_equal(result.omega, sweeps)
    assert result.chain_results == [(chain.name, row.mean()) for chain, row in zip(chains, chained, strict=True)]
    assert result.dri == pytest.approx(formula(np.append(sweeps, chained)))
    assert result.dri_invariant == pytest.approx(formula(sweeps[:4]))
    assert result.dri_stress == pytest.approx(formula(sweeps[4:]))
    assert result.per_transform == pytest.approx({t.name: s.mean() for t, s in zip(suite, sweeps, strict=True)})
    assert result.clean_accuracy == 1
    np.testing.assert_allclose(result.accuracy, (sweeps == 0).mean(2))
    assert result.interval[0] <= result.dri <= result.interval[1]


def test_thresholds_are_where_the_physics_puts_them(result):
    found = result.probe.thresholds[result.probe.transforms.index("doppler_shift")]
    to_next_band = torch.arange(1, 7) / 7
    assert found.isfinite().any()
    # The decoder resolves 12 Hz, which is 0.15 of the way for the lowest tone.
    assert ((found - to_next_band).abs() < 0.15)[found.isfinite()].all()
    assert result.adversarial_thresholds["amplitude_scale"] == math.inf


def test_a_classify_object_a_batch_size_and_the_order_change_nothing(result):
    assert torch.equal(measure(OneAtATime(PitchBands())).omega, result.omega)
    assert measure(lambda x: PitchBands()(x).numpy(), index=DecoderRobustnessIndex(batch_size=2)).dri == result.dri
    assert torch.equal(measure(clips=CLIPS[::-1]).omega, result.omega.flip(2))


def test_an_intensity_of_zero_does_not_lower_any_figure(result):
    with_zero = measure(labels=BANDS, intensities=[0, 0.3, 0.6, 1], thresholds=True, n_points=6)
    assert with_zero.intensities[0] == 0
    assert with_zero.rows() == result.rows()


def test_a_layer_or_batched_method_called_classify_is_part_of_the_model(result):
    model = PitchBands()
    for classify in (torch.nn.Identity(), lambda x: x):
        model.__dict__["classify"] = classify
        assert measure(model).dri == result.dri


def test_true_and_false_are_the_classes_1_and_0():
    class High:
        def classify(self, signal, sr):
            return signal.mean() > 0.5

    index = DecoderRobustnessIndex(["time_shift"])
    assert measure(High(), [CLIPS[0], CLIPS[0] + 1], [False, True], index).clean_accuracy == 1


def test_padding_and_neighbours_never_change_a_clip():
    index = DecoderRobustnessIndex(semantic_distance="l2")
    together = measure(index=index).omega
    padded = torch.nn.utils.rnn.pad_sequence(CLIPS, batch_first=True, padding_value=math.nan)
    assert torch.equal(measure(clips=padded, index=index, lengths=[len(clip) for clip in CLIPS]).omega, together)
    torch.testing.assert_close(measure(clips=CLIPS[2:3], index=index).omega, together[..., 2:3], atol=1e-5, rtol=0)


def test_int16_and_one_channel_clips_are_measured_like_any_other():
    pcm = [(clip * 32768).short().numpy() for clip in CLIPS]
    expected = measure(clips=[clip / 32768 for clip in pcm]).omega
    assert expected.any()
    assert torch.equal(measure(clips=pcm).omega, expected)
    assert torch.equal(measure(OneAtATime(PitchBands()), [clip[None] for clip in pcm]).omega, expected)


def test_the_sr_of_measure_is_the_one_that_the_transforms_use():
    suite, click = make_acoustic_transform_suite(), torch.eye(1, 2000)

    class Delay:
        def classify(self, signal, sr):
            return str(np.flatnonzero(np.abs(signal) > 0.1)[-1])

    class Difference:
        def distance(self, first, second):
            return abs(int(first) - int(second))

    index = DecoderRobustnessIndex(suite[5:6], Difference())
    delays = [measure(Delay(), click, index=index, sr=sr, intensities=[1]).omega.item() for sr in (8000, 16000)]
    assert delays == [400, 800]
    with pytest.raises(InputError, match="Pass the clips' sr"):
        measure(Delay(), click, index=index, sr=None)
    built = DecoderRobustnessIndex(make_acoustic_transform_suite(32000)[5:6], Difference())
    assert measure(Delay(), click, index=built, sr=None, intensities=[1]).omega.item() == 1600
    assert index.measure(Delay(), click, 8000, intensities=[1], thresholds=False).omega.item() == 400


class Window:
    """Changes its answer only while the offset is between 0.22 and 0.33."""

    def classify(self, signal, sr):
        return "other" if 0.22 < signal.mean() < 0.33 else " Same" if signal.mean() else "same "


def test_a_flip_that_does_not_last_is_found_and_never_is_not_one():
    index, offset = DecoderRobustnessIndex(), AcousticTransform("offset", lambda signal, sr, a: signal + a)
    silence = np.zeros(20)
    assert 0.22 < index.find_adversarial_threshold(Window(), silence, SR, offset) <= 0.23
    assert index.find_adversarial_threshold(Window(), silence - 0.779, SR, offset) == 1
    assert index.find_adversarial_threshold(Window(), silence - 1, SR, offset) == math.inf
    assert index.intensity_sweep(Window(), [silence], SR, offset, 5) == [
        (0, 0),
        (0.25, 0.75),
        (0.5, 0),
        (0.75, 0),
        (1, 0),
    ]
    assert index.measure_single_transform(Window(), [silence, silence - 1], SR, offset, 0.3).omegas == [0.75, 0]


def test_the_sensitivity_profile_is_the_last_column(result):
    profile = DecoderRobustnessIndex().sensitivity_profile(PitchBands(), CLIPS, SR)
    assert list(profile.values()) == result.omega[:, -1].mean(1).tolist()


def test_transcripts_of_a_batched_model_are_compared_by_edit_distance():
    def transcribe(x):
        return ["Seven." if loud else "seen" for loud in (x.mean(1) > 0.5).tolist()]

    index = DecoderRobustnessIndex(AcousticTransform("offset", lambda signal, sr, a: signal + a), EditDistance())
    result = measure(transcribe, [tone(400, 200), tone(400, 200) + 1], ["seven", "SEVEN"], index)
    assert result.omega[0].tolist() == [[0, 0], [0.2, 0], [0.2, 0]]
    assert (result.clean_accuracy, result.accuracy.tolist()) == (0.5, [[0.5, 1, 1]])
    assert math.isnan(result.dri_stress)


def test_class_names_join_scores_to_features_and_labels(result):
    names = [f"band {index}" for index in range(8)]
    distance = CodaSemanticDistance(coda_features={name: {"ornamentation": name} for name in names})
    named = measure(labels=[names[b] for b in BANDS], index=DecoderRobustnessIndex(None, distance, class_names=names))
    assert named.omega.unique().tolist() == pytest.approx([0, 0.5435], abs=1e-4)
    assert torch.equal(named.accuracy, result.accuracy)
    with pytest.warns(TorchstressWarning, match="undescribed-answers"):
        measure(index=DecoderRobustnessIndex(["doppler_shift"], distance))


def test_a_constant_decoder_is_not_passed_off_as_perfect():
    with pytest.warns(TorchstressWarning, match="never changes"):
        result = measure(lambda x: ["5R1"] * len(x), CLIPS[:2])
    assert "says nothing" in result.verdict()[0]


def test_silent_clips_are_pointed_out():
    with pytest.warns(TorchstressWarning, match="1 of 3 clips are all zeros"):
        measure(clips=[*CLIPS[:2], torch.zeros(800)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clips": []}, "no clips"),
        ({"clips": np.zeros((0, 100))}, "no clips"),
        ({"clips": [CLIPS[0], CLIPS[1] * math.nan]}, "Clip 1 holds NaN"),
        ({"clips": [np.zeros(0)]}, "at least one"),
        ({"clips": np.zeros((800, 2))}, "T, channels"),
        ({"clips": "folder"}, "load_audio"),
        ({"clips": torch.utils.data.DataLoader(CLIPS[:2], 2)}, "DataLoader"),
        ({"clips": [(CLIPS[0], SR)]}, "tuple"),
        ({"decoder": torch.nn.Linear(800, 3)}, "never padded"),
        ({"labels": [1, 2]}, "2 labels for 6"),
        ({"labels": [8] * 6}, "8 classes"),
        ({"labels": ["cat"] * 6}, "class_names"),
        ({"lengths": [900] * 6}, "cannot be 900"),
        ({"sr": 0}, "hertz"),
        ({"intensities": [0]}, "above 0"),
        ({"intensities": [2]}, "from 0 to 1"),
        ({"decoder": object()}, "classify"),
        ({"decoder": type("NoRate", (), {"classify": lambda self, signal: "a"})()}, "signal, sr"),
        ({"decoder": lambda x: x[:, :3] * math.nan}, "NaN"),
        ({"decoder": lambda x: x[:, None]}, "not an answer"),
        ({"index": DecoderRobustnessIndex(class_names=["a", "b"])}, "2 class names"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        measure(**options)


def test_the_dri_is_identical_in_another_process():
    program = (
        "from tests.support.sound import *; from torchstress.audio import DecoderRobustnessIndex as Index;"
        "result = Index(None, 'l2').measure(PitchBands(), tones([800, 640])[0], sr=SR, n_chains=6, thresholds=False);"
        "print(result.dri, *result.interval)"
    )
    environment = os.environ | {"PYTHONHASHSEED": "4321"}
    there = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, capture_output=True, check=True)
    here = measure(clips=tones([800, 640])[0], index=DecoderRobustnessIndex(None, "l2"))
    assert here.dri > 0
    assert list(map(float, there.stdout.split())) == [here.dri, *here.interval]


def test_another_seed_draws_afresh(result):
    other = measure(index=DecoderRobustnessIndex(seed=1))
    assert not torch.equal(other.omega, result.omega)
    assert [name for name, _ in other.chain_results] != [name for name, _ in result.chain_results]


def test_a_run_resumes_only_for_the_same_sound(tmp_path):
    def files():
        return len(list(tmp_path.rglob("*.safetensors")))

    first = measure(clips=CLIPS[:2], labels=BANDS[:2], checkpoint_dir=tmp_path)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")}
    assert measure(clips=CLIPS[:2], labels=BANDS[:2], checkpoint_dir=tmp_path).rows()[0] == first.rows()[0]
    # A resume replays a few rows, but a shard that was computed again would be written again.
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")} == written
    stored = files()
    measure(clips=[CLIPS[0], CLIPS[3]], labels=BANDS[:2], checkpoint_dir=tmp_path)
    measure(clips=CLIPS[:2], labels=BANDS[:2], checkpoint_dir=tmp_path, sr=16000)
    assert files() == 3 * stored


def test_it_survives_saving_and_has_its_report(result, tmp_path):
    loaded = ts.load(result.save(tmp_path / "dri.safetensors"))
    assert (loaded.dri, loaded.adversarial_thresholds, str(loaded)) == (
        result.dri,
        result.adversarial_thresholds,
        str(result),
    )
    page = loaded.report(tmp_path / "dri.html").read_text()
    assert all(text in page for text in ("Decoder Robustness Index", "Interactions", "Topology", "doppler_shift"))


def test_files_of_the_first_format_still_open():
    kinds = ("audio.dri", "probing.structure", "probing.interactions")
    dri, probe, chains = (ts.load(ROOT / "tests" / "formats" / "v1" / f"{kind}.safetensors") for kind in kinds)
    assert (dri.dri, dri.dri_stress, dri.clean_accuracy) == pytest.approx((0.1890625, 0.196875, 1))
    assert probe.median_thresholds["spectral_mask"] == pytest.approx(0.7875)
    assert probe.matrix[2, -1] == 0.375
    assert chains.chains[0] == "amplitude_scale@0.3 -> doppler_shift@0.3"


def test_a_digit_classifier_trained_on_real_speech(shared_data):
    training, (clips, labels) = sound.spoken_digits(shared_data / "fsdd")
    result = measure(sound.train_digit_net(*training, steps=120), clips[::15], labels[::15])
    assert result.clean_accuracy >= 0.7
    assert result.per_transform["amplitude_scale"] == 0  # it divides by its peak
    assert result.per_transform["additive_noise"] > 0.1


def test_a_coda_decoder_on_click_trains_synthesised_from_real_timings(shared_data):
    timings = sound.coda_timings(shared_data / "whale_codas" / "DominicaCodas.csv")
    decoder, (names, intervals) = sound.CodaDecoder(timings[::2]), zip(*timings[1::800], strict=True)
    result = measure(decoder, [*map(sound.click_train, intervals)], names)
    assert result.clean_accuracy >= 0.8
    assert result.dri_invariant < 0.05 < result.dri_stress


def test_class_names_serve_every_kind_of_decoder():
    def function(signal, sr):
        return int(PitchBands()(torch.from_numpy(signal)[None]).argmax())

    names = list("abcdefgh")
    features = {name: {"rhythm": band // 2, "tempo": band} for band, name in enumerate(names)}
    index = DecoderRobustnessIndex(None, CodaSemanticDistance(coda_features=features), class_names=names)
    labels = [names[band] for band in BANDS]
    results = [
        measure(d, labels=labels, index=index) for d in (PitchBands(), function, SimpleNamespace(classify=function))
    ]
    assert {(result.dri, result.clean_accuracy) for result in results} == {(results[0].dri, 1)}
    assert "weights=dict(rhythm=1.0, tempo=0.7" in results[0].provenance["distance"]


def test_one_transform_has_no_chains():
    result = measure(index=DecoderRobustnessIndex(["doppler_shift"]))
    assert not result.chain_results
    assert result.dri == result.dri_stress > 0


def test_an_unseeded_transform_is_reported():
    own = AcousticTransform("own", lambda signal, sr, a: signal + np.random.default_rng().normal(size=len(signal)))
    with pytest.warns(TorchstressWarning, match="own gave two different results"):
        measure(index=DecoderRobustnessIndex([own]))


def test_answers_and_names_keep_the_order_of_clips_of_many_lengths(result):
    assert result.probe.metadata["answers"] == [str(band) for band in BANDS]
    names = [str(band) for band in BANDS]
    named = measure(labels=[*names[:2], names[0], *names[3:]]).probe.arrays["clean_correct"]
    assert named.tolist() == [True, True, False, True, True, True]
