"""DRI sweeps and 50 chains against eris-ketos 0.2.0, on 100 one-second clips and a small convolutional decoder."""

import argparse

import torch
from eris_ketos import DecoderRobustnessIndex as PeerIndex
from eris_ketos import make_acoustic_transform_suite as peer_suite
from eris_ketos.acoustic_transforms import TransformChain as PeerChain
from torch import nn

from benchmarks.harness import DEVICE, print_machine, print_ratio, race_on_one_core
from torchstress import StructureProbe, TransformChain
from torchstress.audio import CodaSemanticDistance, DecoderRobustnessIndex, make_acoustic_transform_suite

CLIPS, CHAINS, CONDITIONS = 100, 50, 1 + 9 * 3 + 50


def decoder():
    torch.manual_seed(0)
    layers = [nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 16, 64, 16), nn.ReLU(), nn.Conv1d(16, 32, 8, 4), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 10)).to(DEVICE).eval()


class OneClipAtATime:
    def __init__(self, model):
        self.model = model

    def classify(self, signal, sr):
        return str(int(self.model(torch.from_numpy(signal)[None].to(DEVICE)).argmax()))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sr", type=int, default=32000)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    print_machine()
    model, sr = decoder(), args.sr
    x = torch.sin(torch.arange(sr) * torch.rand(CLIPS, 1)) * 0.3 + torch.randn(CLIPS, sr) * 0.03
    x, clips = x.to(DEVICE), list(x.numpy())
    model[-1].bias -= model(x).mean(0)  # so that the clips fall into many classes

    def ours(signals):
        return DecoderRobustnessIndex().measure(model, signals, sr=sr, n_chains=CHAINS, thresholds=False)

    def peer(signals):  # its threshold search cannot be switched off, but reads one clip: under 1% of its calls
        return PeerIndex(peer_suite()).measure(OneClipAtATime(model), signals, sr=sr, n_chains=CHAINS)

    # The peer's chains have 1 to 3 steps and ours 2 to 3, so the defaults are not the same work.
    suite = {transform.name: transform for transform in make_acoustic_transform_suite(sr)}
    its_chains = [
        TransformChain([(suite[step.name], level) for step, level in chain.transforms])
        for chain in PeerChain.generate_chains(peer_suite(), n_chains=CHAINS)
    ]
    probe = StructureProbe(suite, distance=CodaSemanticDistance(), intensities=[0.3, 0.6, 1.0])

    ours(clips[:4]), peer(clips[:1])
    contenders = {
        "ours": lambda: ours(clips),
        "same chains": lambda: probe.scan(model, clips, chains=its_chains),
        "peer": lambda: peer(clips),
        "floor": lambda: [model(half) for _ in range(CONDITIONS) for half in x.split(CLIPS // 2)],
    }
    best = race_on_one_core(contenders, args.rounds, warm_up=False)
    for name, label in (("same chains", "on the peer's 50 chains"), ("ours", "each on its own 50 chains")):
        detail = f"{best['peer']:.1f} s against {best[name]:.1f} s"
        print_ratio(f"eris-ketos over torchstress, {label}", best["peer"] / best[name], at_least=4, detail=detail)
    print_ratio("eris-ketos over the batched decoder alone", best["peer"] / best["floor"])
    print_ratio("torchstress over the batched decoder alone", best["ours"] / best["floor"])


if __name__ == "__main__":
    main()
