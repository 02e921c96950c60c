"""Peak memory of a DRI over all nine transforms, for one clip of up to ten minutes at 48 kHz."""

import torch

from benchmarks.harness import peak_megabytes, print_machine
from torchstress.audio import DecoderRobustnessIndex

SR = 48000


def measure(seconds):
    index = DecoderRobustnessIndex(semantic_distance="l2", device="cpu")
    clip = torch.randn(seconds * SR)
    index.measure(lambda x: x[:, ::SR], [clip], sr=SR, intensities=[1], n_chains=3, thresholds=False)


def main():
    print_machine()
    measure(1)
    idle = peak_megabytes()
    for seconds in (150, 300, 600):  # ascending, since the peak never falls
        measure(seconds)
        used = peak_megabytes() - idle
        print(f"{seconds:4d} s: {used:6.0f} MB, {used * 2**20 / (seconds * SR):4.0f} bytes per sample", flush=True)


if __name__ == "__main__":
    main()
