"""Sound: nine transforms, distances between answers, and the Decoder Robustness Index. Needs the `audio` extra."""

from torchstress.audio.coda import CODA_FEATURE_WEIGHTS, CodaSemanticDistance
from torchstress.audio.dri import DecoderRobustnessIndex
from torchstress.audio.suite import AcousticTransform, make_acoustic_transform_suite
from torchstress.core.distances.label_distances import EditDistance
from torchstress.loading.audio import load_audio
from torchstress.threats.norms import SNR
from torchstress.transforms.chain import TransformChain
from torchstress.transforms.sound.amplitude import AdditiveNoise, AmplitudeScale, ClickDropout, PinkNoise
from torchstress.transforms.sound.filters import MultipathEcho, SpectralMask
from torchstress.transforms.sound.timing import DopplerShift, TimeShift, TimeStretch
from torchstress.transforms.waveform import WaveformTransform

__all__ = [
    "CODA_FEATURE_WEIGHTS",
    "SNR",
    "AcousticTransform",
    "AdditiveNoise",
    "AmplitudeScale",
    "ClickDropout",
    "CodaSemanticDistance",
    "DecoderRobustnessIndex",
    "DopplerShift",
    "EditDistance",
    "MultipathEcho",
    "PinkNoise",
    "SpectralMask",
    "TimeShift",
    "TimeStretch",
    "TransformChain",
    "WaveformTransform",
    "load_audio",
    "make_acoustic_transform_suite",
]
