"""The default five-dimension campaign beside structural-fuzzing 0.4.0: do they agree, and how much faster is it?"""

import sys

import numpy as np
import structural_fuzzing

from benchmarks.harness import print_machine, print_ratio, race_on_one_core
from tests.support.objectives import Defects, Mixing
from tests.support.shared import DATA
from torchstress.params import compute_mri, run_campaign


def mri_agreement(objective, params, seeds=range(20)):
    """One MRI is noisy, so the means over several seeds are compared, to within three standard errors."""
    ours = [compute_mri(params, objective.batched, n_perturbations=2000, seed=s, batched=True).mri for s in seeds]
    theirs = [
        structural_fuzzing.compute_mri(params, objective.plain, 2000, rng=np.random.default_rng(s)).mri for s in seeds
    ]
    error = np.sqrt((np.var(ours, ddof=1) + np.var(theirs, ddof=1)) / len(seeds))
    label = f"MRI over {len(seeds)} seeds: {np.mean(ours):.3f} and {np.mean(theirs):.3f} (standard error {error:.3f})"
    return {label: abs(np.mean(ours) - np.mean(theirs)) < 3 * error}


def agreement(objective, ours, theirs):
    def dims(results):
        return [result.dims for result in results]

    best = ours.best.param_values
    gap = max(abs(a.mae - b.mae) for a, b in zip(ours.subset_results, theirs.subset_results, strict=True))
    checks = {
        f"order of all {len(ours.subset_results)} subsets": dims(ours.subset_results) == dims(theirs.subset_results),
        f"their MAEs (largest gap {gap:.1e})": gap < 1e-9,
        "best parameters": np.allclose(best, theirs.subset_results[0].param_values),
        "frontier": dims(ours.pareto_results) == dims(theirs.pareto_results),
        "sensitivity order": [r.dim for r in ours.sensitivity_results] == [r.dim for r in theirs.sensitivity_results],
        **mri_agreement(objective, best),
    }
    for label, agrees in checks.items():
        print(f"  {'agree ' if agrees else 'DIFFER'}  {label}")
    print(f"          the campaigns' own MRIs: {ours.mri_result.mri:.3f} and {theirs.mri_result.mri:.3f}")
    return all(checks.values())


def compare(label, objective):
    def theirs():  # without its two extra baselines, so that both sides run the same six stages
        return structural_fuzzing.run_campaign(objective.names, objective.plain, run_baselines=False, verbose=False)

    def batched():
        report = run_campaign(objective.names, objective.batched, batched=True)
        report.verdict()  # the reductions and the bootstrap are lazy
        return report

    print(label)
    report = batched()
    print(*(f"  {sentence}" for sentence in report.verdict()), sep="\n")
    agrees = agreement(objective, report, theirs())
    vectors = np.array_split(np.ones((report.provenance["evaluations"], 5)), report.provenance["evaluations"] // 500)
    times = race_on_one_core(
        {
            "theirs": theirs,
            "batched": batched,
            "plain": lambda: run_campaign(objective.names, objective.plain),
            "floor": lambda: [objective.batched(batch) for batch in vectors],
        },
        rounds=2,
        warm_up=False,
    )
    for name, label, target in (
        ("batched", "speed-up with the batched function", 20),
        ("floor", "ceiling: the batched function's own time alone", None),
        ("plain", "speed-up with the plain function", None),
    ):
        detail = f"{times['theirs']:.2f} s against {times[name]:.3f} s"
        print_ratio(f"  {label}", times["theirs"] / times[name], at_least=target, detail=detail)
    return agrees


def main():
    print_machine()
    agrees = compare("Closed form, six targets", Mixing())
    if (table := DATA / "defects" / "KC1_clean.csv").is_file():
        agrees &= compare("Defect prediction on KC1_clean.csv", Defects(table))
    else:
        print(f"Skipped the campaign on real data, which needs {table}")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
