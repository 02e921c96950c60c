"""Sound: nine transforms, distances between answers, and the Decoder Robustness Index. Needs the `audio` extra."""

from torchstress.audio.coda import CODA_FEATURE_WEIGHTS, CodaSemanticDistance
from torchstress.audio.dri import DecoderRobustnessIndex
from torchstress.audio.suite import AcousticTransform, make_acoustic_transform_suite
from torchstress.core.distances.label_distances import EditDistance
from torchstress.loading.audio import load_audio
from torchstress.threats.norms import SNR
from torchstress.transforms.chain import TransformChain
from torchstress.transforms.sound.amplitude import AdditiveNoise as AdditiveNoise
from torchstress.transforms.sound.amplitude import AmplitudeScale as AmplitudeScale
from torchstress.transforms.sound.amplitude import ClickDropout as ClickDropout
from torchstress.transforms.sound.amplitude import PinkNoise as PinkNoise
from torchstress.transforms.sound.filters import MultipathEcho as MultipathEcho
from torchstress.transforms.sound.filters import SpectralMask as SpectralMask
from torchstress.transforms.sound.timing import DopplerShift as DopplerShift
from torchstress.transforms.sound.timing import TimeShift as TimeShift
from torchstress.transforms.sound.timing import TimeStretch as TimeStretch
from torchstress.transforms.waveform import WaveformTransform as WaveformTransform

__all__ = [
    "CODA_FEATURE_WEIGHTS",
    "SNR",
    "AcousticTransform",
    "CodaSemanticDistance",
    "DecoderRobustnessIndex",
    "EditDistance",
    "TransformChain",
    "load_audio",
    "make_acoustic_transform_suite",
]
