import numpy as np
import pytest
import torch
import torchaudio
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.card import sealed_card
from tests.support.sound import SR, tone
from torchstress import InputError, audio
from torchstress.testing import check_transform
from torchstress.transforms.sound.vocoder import Vocoder

SUITE = audio.make_acoustic_transform_suite(SR)
every_transform = pytest.mark.parametrize("transform", SUITE, ids=lambda transform: transform.name)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def copies(clip, count=12):
    """Rows with one content and different draws."""
    return clip.expand(count, -1), torch.arange(count)


def pitch(x):
    middle = x[:, SR // 8 : 3 * SR // 4]
    return torch.fft.rfft(middle * torch.hann_window(middle.shape[1]), 16 * SR).abs().argmax(1) / 16


def test_the_suite_has_the_nine_names_and_kinds():
    assert [t.name for t in SUITE if t.is_invariant] == [
        "amplitude_scale",
        "time_shift",
        "additive_noise",
        "pink_noise",
    ]
    stress = ["doppler_shift", "multipath_echo", "time_stretch", "spectral_mask", "click_dropout"]
    assert [t.name for t in SUITE if not t.is_invariant] == stress


@every_transform
@pytest.mark.parametrize("shape", [(3, 2000), (2, 2, 1001)])
def test_contract(transform, shape):
    check_transform(transform, noise(*shape))


@every_transform
def test_stays_on_the_device(transform):
    with sealed_card(transform) as device:
        x, level = (torch.rand(shape, device=device, requires_grad=True) for shape in [(3, 2, 500), (3,)])
        gradients = torch.autograd.grad(transform(x, level).sum(), [x, level])
        assert [gradient.device for gradient in gradients] == [device, device]


@pytest.mark.cuda
@every_transform
def test_cuda_agrees_with_the_cpu(transform):
    x = torch.stack([tone(440), tone(1234)])
    torch.testing.assert_close(transform(x.cuda(), 0.7).cpu(), transform(x, 0.7), atol=0.02, rtol=0)


@every_transform
def test_gradients_match_finite_differences(transform):
    x, weights = noise(2, 2, 600).double().unbind()
    key, level = torch.arange(2), torch.tensor([0.3712, 0.8123], dtype=torch.float64)

    def total(gains, level):
        return (transform(x * gains.repeat_interleave(200), level, key=key) * weights).sum()

    inputs = (torch.ones(3, dtype=torch.float64, requires_grad=True), level.requires_grad_())
    assert torch.autograd.gradcheck(total, inputs, eps=1e-7, atol=0.02, rtol=0.01)


@every_transform
def test_gradients_are_finite_for_clicks_in_silence(transform):
    x = torch.zeros(2, 2000)
    x[:, ::700] = 1
    level = torch.tensor([0.0, 0.6], requires_grad=True)
    gradients = torch.autograd.grad(transform(x.requires_grad_(), level).square().sum(), [x, level])
    assert all(gradient.isfinite().all() for gradient in gradients)


@given(length=st.integers(1, 300), level=st.floats(0, 1))
def test_any_length_is_kept_and_channels_are_treated_alike(length, level):
    x = noise(1, length)
    for transform in SUITE:
        out = transform(x, level)
        assert out.shape == x.shape
        assert out.isfinite().all()
        assert torch.equal(transform(x[:, None], level)[:, 0], out)
        if "noise" not in transform.name:
            stereo = transform(torch.stack([x, x], 1), level)
            torch.testing.assert_close(stereo[:, 0], stereo[:, 1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("level", [0.4, 1.0])
def test_doppler_moves_a_tone_by_its_ratio(level):
    x, key = copies(tone(1000))
    assert set(pitch(audio.DopplerShift()(x, level, key=key)).tolist()) == {1000 - 50 * level, 1000 + 50 * level}


def test_doppler_agrees_with_torchaudio_at_a_ratio_that_it_can_do():
    x, key = copies(tone(310) + tone(1270))
    out = audio.DopplerShift()(x, 1.0, key=key)
    for row, faster in zip(out, pitch(audio.DopplerShift()(copies(tone(1000))[0], 1.0, key=key)) > 1000, strict=True):
        expected = torchaudio.functional.resample(x[0], 21 if faster else 19, 20, lowpass_filter_width=32)
        torch.testing.assert_close(row[50:7500], expected[50:7500], atol=0.012, rtol=0)
        assert not faster or not row[7650:].any()


def test_doppler_keeps_its_phase_far_into_a_long_clip():
    out = audio.DopplerShift(speed_max=2**-5)(tone(1000, 2**21)[None], 1.0)[0]
    errors = [(out - tone(1000 * speed, 2**21))[2_000_000:2_001_000].abs().max() for speed in (31 / 32, 33 / 32)]
    assert min(errors) < 0.01


@pytest.mark.parametrize("hertz", [440, 1000, 2345])
def test_stretch_keeps_the_pitch_and_moves_the_end(hertz):
    x, key = copies(tone(hertz) * (torch.arange(SR) < 6000))
    out = audio.TimeStretch(sr=SR)(x, 1.0, key=key)
    assert (pitch(out) - hertz).abs().max() < 1
    assert out[:, 1000:4000].std(1).min() > 0.9 * 0.5**0.5
    speed = 6000 / (SR - (out.abs() > 0.4).flip(1).int().argmax(1))
    assert 0.79 < speed.min() < 0.9
    assert 1.1 < speed.max() < 1.21


@pytest.mark.parametrize("rate", [0.85, 0.94, 0.98, 1.02, 1.06, 1.15])
def test_a_tone_that_starts_in_silence_keeps_its_level(rate):
    x = torch.stack([tone(hertz) for hertz in range(300, 1000, 20)])[:, None] * (torch.arange(SR) > 1600)
    out = Vocoder(x, SR).play(torch.full((len(x), 1, 1), rate, dtype=torch.float64))
    assert (20 * (out[..., 2500:6500].std(2) / 0.5**0.5).log10()).abs().max() < 0.5


# At rate 0.8 it is torchaudio that is 11% from the exact answer.
@pytest.mark.parametrize(("rate", "from_torchaudio"), [(0.8, 0.12), (1.0, 0.001), (1.17, 0.04)])
def test_the_vocoder_agrees_with_torchaudio_and_with_the_exact_answer(rate, from_torchaudio):
    def swelling_tones(speed):
        time = torch.arange(SR) * speed / SR
        return (0.6 + 0.4 * torch.sin(19 * time)) * tone(523) + time * tone(1480)

    x = swelling_tones(1)
    vocoder = Vocoder(x[None, None], SR)
    size, hop, window = len(vocoder.window), vocoder.hop, vocoder.window

    def spectrum(sound):
        return torch.stft(sound, size, hop, window=window, pad_mode="constant", return_complex=True)

    advance = torch.linspace(0, torch.pi * hop, size // 2 + 1)[:, None]
    theirs = torch.istft(torchaudio.functional.phase_vocoder(spectrum(x), rate, advance), size, hop, window=window)
    ours = vocoder.play(torch.full((1, 1, 1), rate, dtype=torch.float64))[0, 0]
    # Each picks its own starting phases, so what must agree is the magnitude of every bin and frame.
    got, reference, exact = (spectrum(sound[500:6500]).abs() for sound in (ours, theirs, swelling_tones(rate)))
    assert (got - reference).norm() < from_torchaudio * reference.norm()
    assert (got - exact).norm() < 0.06 * exact.norm()


@pytest.mark.parametrize("rate", [1 - 1e-6, 1 + 1e-6])
def test_the_vocoder_does_not_jump_at_rate_one(rate):
    x = noise(1, 1, SR)
    assert (Vocoder(x, SR).play(torch.full((1, 1, 1), rate, dtype=torch.float64)) - x).norm() < 0.001 * x.norm()


@pytest.mark.parametrize(("sr", "level"), [(8000, 1.0), (8000, 0.5), (32000, 0.3), (48000, 0.6)])
def test_the_echo_has_its_delay_and_gain(sr, level):
    x, delay = noise(1, 5000), round(0.05 * level * sr)
    expected = x.clone()
    expected[:, delay:] += 0.3 * level * x[:, :-delay]
    torch.testing.assert_close(audio.MultipathEcho(sr=sr)(x, level), expected, atol=2e-4, rtol=0)


def test_an_echo_between_two_samples_keeps_its_gain_at_high_pitch():
    x = tone(3000)[None]
    echo = (audio.MultipathEcho(sr=SR)(x, 200.5 / 400) - x)[0, 1000:7000]
    expected = 0.3 * 200.5 / 400 * torch.sin(2 * torch.pi * 3000 / SR * (torch.arange(1000, 7000).double() - 200.5))
    torch.testing.assert_close(echo, expected.float(), atol=0.001, rtol=0)


@pytest.mark.parametrize("kind", [audio.AdditiveNoise, audio.PinkNoise])
@pytest.mark.parametrize(("level", "decibels"), [(1, 0), (0.6, 16), (0.3, 28), (0.1, 36), (0.05, 44.02)])
def test_snr_is_as_documented(kind, level, decibels):
    x = torch.stack([tone(300), 1e-3 * tone(700)])
    snr = 20 * (x.norm(dim=1) / (kind()(x, level) - x).norm(dim=1)).log10()
    assert snr.tolist() == pytest.approx([decibels] * 2, abs=0.01)


@pytest.mark.parametrize(("kind", "slope"), [(audio.AdditiveNoise, 0), (audio.PinkNoise, -1)])
def test_the_noise_has_its_slope(kind, slope):
    x, key = copies(tone(300, 4 * SR))
    hertz, power = signal.welch((kind(sr=SR)(x, 1.0, key=key) - x).numpy(), SR, nperseg=2048)
    assert np.polyfit(np.log(hertz[4:-1]), np.log(power.mean(0)[4:-1]), 1)[0] == pytest.approx(slope, abs=0.02)


@pytest.mark.parametrize("kind", [audio.AdditiveNoise, audio.PinkNoise])
def test_clips_of_one_length_get_different_noise(kind):
    x = torch.stack([tone(300), tone(301)])
    assert torch.corrcoef((kind()(x, 1.0) - x).diff())[0, 1].abs() < 0.06


def test_gain_is_log_uniform_over_two_decades():
    x, key = copies(torch.ones(9), 20000)
    exponent = audio.AmplitudeScale()(x, 0.5, key=key)[:, 0].log10().sort().values
    torch.testing.assert_close(exponent, torch.linspace(-0.5, 0.5, 20000), atol=0.015, rtol=0)


def test_the_shift_is_circular_and_within_a_quarter():
    x, key = copies(noise(1001), 60)
    out = audio.TimeShift()(x, 1.0, key=key)
    shifts = ((out.argmax(1) - x.argmax(1) + 500) % 1001 - 500).tolist()
    torch.testing.assert_close(out, torch.stack([x[0].roll(shift) for shift in shifts]))
    assert -250 <= min(shifts) < -200
    assert 200 < max(shifts) <= 250
    torch.testing.assert_close(audio.TimeShift()(x, 0.377, key=key).norm(dim=1), x.norm(dim=1))


@pytest.mark.parametrize("level", [0.3, 1.0])
def test_the_mask_removes_one_band_of_its_width(level):
    x, key = copies(torch.eye(1, SR)[0])
    gone = torch.fft.rfft(audio.SpectralMask()(x, level, key=key)).abs() < 0.5
    assert gone.float().mean(1).tolist() == pytest.approx([0.4 * level] * len(x), abs=0.001)
    assert gone.diff(dim=1).sum(1).max() == 2


@pytest.mark.parametrize(("level", "spans"), [(0.05, 1), (0.3, 3), (1.0, 10)])
def test_dropout_silences_its_spans(level, spans):
    x, key = copies(torch.ones(SR))
    out = audio.ClickDropout()(x, level, key=key)
    assert (1 - out).mean(1).tolist() == pytest.approx([spans * 0.03 * level] * len(x), rel=0.02)
    assert ((out == 0).int().diff(dim=1, prepend=torch.zeros(len(x), 1)) == 1).sum(1).tolist() == [spans] * len(x)


class Allocated(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.total += sum(leaf.nbytes for leaf in tree_leaves(out) if isinstance(leaf, torch.Tensor))
        return out


@pytest.mark.parametrize("transform", audio.make_acoustic_transform_suite(48000), ids=lambda transform: transform.name)
def test_memory_is_linear_up_to_ten_minutes_at_48_khz(transform):
    per_sample = []
    for length in (48000 * 10, 48000 * 600):
        with Allocated() as allocated:
            transform(torch.empty(1, length, device="meta"), 1.0)
        per_sample.append(allocated.total / length)
    assert per_sample[1] <= 1.02 * per_sample[0]


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(2, 100, dtype=torch.int16), "32768"),
        (torch.zeros(2, 100, 2), "time last"),
        (torch.zeros(2, 1, 10, 10), "time last"),
        (np.zeros((100, 2)), "transpose"),
        (np.array([0.0, np.nan]), "NaN"),
        (np.arange(10), "full scale"),
    ],
)
def test_what_is_not_sound_is_refused(x, message):
    with pytest.raises(InputError, match=message):
        audio.AmplitudeScale()(x)
