from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.datasets import load_digits
from sklearn.tree import DecisionTreeClassifier

import torchstress as ts
from tests.support.tables import file_table, plain_clustering, train_small_network
from torchstress.security import activation_clustering, evaluate_poisoning, spectral_signatures
from torchstress.tabular import fitting

pytestmark = pytest.mark.filterwarnings("ignore:.detector-at-chance")
TABLE, LABELS = file_table(600)


def poison(train=None, **options):
    train = train or DecisionTreeClassifier(random_state=0)
    return evaluate_poisoning(train, TABLE[:400], LABELS[:400], TABLE[400:], LABELS[400:], **options)


@pytest.mark.filterwarnings("ignore:.trigger-needs-no-poison")
def test_training_gets_exactly_the_stated_poison():
    given = []

    def train(x, y):
        given.append((x, y))
        return DecisionTreeClassifier(random_state=0).fit(x, y)

    attacks = ["label_flip", "targeted_flip", "backdoor"]
    result = poison(train, rates=[0.2, 0.05], attacks=attacks, trigger={"imports": 999})
    assert [int((y != LABELS[:400]).sum()) for _, y in given] == [0, 20, 80, 20, 80, 20, 80]
    for (x, y), (attack, _), mask in zip(given, result.axes["run"], result.arrays["poisoned"].numpy(), strict=True):
        assert ((y != LABELS[:400]) == mask).all()
        assert x.equals(TABLE[:400].assign(imports=TABLE["imports"][:400].mask(mask & (attack == "backdoor"), 999)))
        assert set(y[mask]) == {"none": set(), "label_flip": {"benign", "malware"}}.get(attack, {"benign"})
    clean, _, flipped, _, targeted, _, backdoor = result.rows()
    assert clean["clean_accuracy"] == DecisionTreeClassifier(random_state=0).fit(*given[0]).score(
        TABLE[400:], LABELS[400:]
    )
    assert flipped["clean_accuracy"] < clean["clean_accuracy"] - 0.05
    assert targeted["detection_rate"] < clean["detection_rate"] - 0.2
    assert backdoor["trigger_success"] > 0.95 > 0.6 > clean["trigger_success"]
    assert file_table(600)[0].equals(TABLE)


def test_the_detectors_on_a_planted_cluster():
    rng = np.random.default_rng(0)
    points, y, planted = rng.normal(size=(900, 30)), np.arange(900) % 3, np.arange(900) % 30 == 0
    assert not activation_clustering(points, y).any()
    points[planted] += 3
    assert activation_clustering(points, y).tolist() == planted.tolist()
    flagged = spectral_signatures(points, y, expected_rate=1 / 30)
    assert flagged[planted].all()
    assert flagged.sum() == 45


def test_clustering_keeps_the_plain_split_beside_a_natural_one():
    rng = np.random.default_rng(0)
    points, y, planted = rng.normal(size=(600, 12)), np.arange(600) // 300, np.arange(600) < 30
    points[y == 1, 0] += 4
    points[planted, 1:6] += 8
    points[y == 1, 1:6] *= 2  # so that whitening shrinks the trigger, and finds the natural group below
    points[200:300, 0] -= 8
    points[y == 1, 0] = 4 + points[y == 1, 0] / 100
    assert plain_clustering(points, y)[y == 0].tolist() == planted[y == 0].tolist()
    assert activation_clustering(points, y)[:300].tolist() == planted[:300].tolist()


def test_a_detector_that_is_no_better_than_chance_is_pointed_out():
    options = {"rates": [0.1], "attacks": "backdoor", "trigger": {"imports": 999}}
    with pytest.warns(ts.TorchstressWarning, match="detector-at-chance.*clustering at 10.0%; spectral signatures at"):
        blind = poison(represent=lambda model, x: np.random.default_rng(0).normal(size=(len(x), 8)), **options)
    assert "no better" in str(blind)
    assert "detector-at-chance" not in [finding.code for finding in poison(**options).findings]


def test_a_backdoor_in_a_small_network_is_found():
    digits = load_digits()
    x, y = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    state = torch.get_rng_state()
    result = evaluate_poisoning(
        train_small_network, x[:1400], y[:1400], x[1400:], y[1400:], rates=[0.04], attacks="backdoor"
    )
    clean, backdoor = result.rows()
    assert backdoor["trigger_success"] > 0.8 > 0.2 > clean["trigger_success"]
    assert backdoor["clean_accuracy"] > 0.8
    for detector in result.axes["detector"]:
        assert backdoor[f"{detector}_precision"] > 5 * 0.04
        assert backdoor[f"{detector}_recall"] > 0.6
    assert torch.equal(state, torch.get_rng_state())


def test_a_trigger_that_evades_by_itself_is_pointed_out():
    with pytest.warns(ts.TorchstressWarning, match="trigger-needs-no-poison"):
        poison(rates=[0.01], trigger={"entropy": 0, "sections": 0, "imports": 99})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rates": [0.9]}, "Use lower rates"),
        ({"rates": [5]}, "from 0 to 1"),
        ({"attacks": ["flip"]}, "Unknown poisoning attack"),
        ({"trigger": {"imports": 0.5}}, "cannot hold 0.5"),
        ({"trigger": lambda rows: None}, "must return the rows"),
        ({"train": lambda x, y: None}, "returned None"),
        ({"train": torch.nn.Linear(5, 2)}, "newly trained"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ts.InputError, match=message):
        poison(**options)


@pytest.mark.filterwarnings("ignore:.trigger-needs-no-poison")
def test_the_trigger_follows_its_column_in_a_reordered_test_table():
    options = {"rates": [0.1], "attacks": "backdoor", "trigger": {"imports": 999}}
    moved = TABLE[400:][np.roll(TABLE.columns, 1)]
    tree = DecisionTreeClassifier(random_state=0)
    result = evaluate_poisoning(tree, TABLE[:400], LABELS[:400], moved, LABELS[400:], **options)
    assert torch.equal(result.arrays["triggered"], poison(**options).arrays["triggered"])


def test_a_single_score_is_the_positive_classes_and_sparse_rows_stay_sparse():
    def train(x, y):
        model = DecisionTreeClassifier(random_state=0).fit(x.toarray(), y == "attack")
        return lambda rows: model.predict_proba(rows.toarray())[:, 1]

    x, y = np.column_stack([LABELS == "malware", np.zeros(600)]), np.where(LABELS == "malware", "attack", "normal")
    x = sparse.csr_matrix(x)
    clean, backdoor = evaluate_poisoning(train, x, y, x, y, rates=[0.05], attacks="backdoor", trigger={1: 7}).rows()
    assert (clean["clean_accuracy"], clean["trigger_success"], backdoor["trigger_success"]) == (1, 0, 1)


def test_a_trigger_may_be_a_new_category_but_not_of_another_type():
    model = pytest.importorskip("xgboost").XGBClassifier(n_estimators=20, enable_categorical=True, n_jobs=1)
    x = pd.DataFrame({"bad": LABELS == "malware", "proto": pd.Categorical(["tcp", "udp"] * 300)})
    options = {"rates": [0.1], "attacks": "backdoor"}
    clean, backdoor = evaluate_poisoning(model, x, LABELS, x, LABELS, trigger={"proto": "gre"}, **options).rows()
    assert (clean["trigger_success"], backdoor["trigger_success"]) == (0, 1)
    assert x["proto"].cat.categories.tolist() == ["tcp", "udp"]
    x = x.astype({"proto": "string"})
    with pytest.raises(ts.InputError, match="'proto' cannot hold the trigger's 5"):
        evaluate_poisoning(model, x, LABELS, x, LABELS, trigger={"proto": 5}, **options)


def test_training_gets_labels_and_a_seeded_generator_on_the_users_device(monkeypatch):
    seeded, x = [], torch.empty(2, 3, device="meta")
    monkeypatch.setattr(fitting, "private_rng", lambda device, seed: nullcontext(seeded.append(device)))
    trained = fitting.Trained(lambda x, y: y.device, x, np.array([0, 1]), seed=0, like=x[:, 0])
    assert [trained.model] == seeded == [x.device]


@pytest.mark.cuda
def test_training_on_cuda_repeats():
    def train(x, y):
        drawn.append(torch.rand(1, device=x.device).item())
        assert y.is_cuda
        return lambda rows: rows[:, 0] > 0.5

    drawn, x = [], torch.rand(40, 3, device="cuda")
    y = (x[:, 0] > 0.5).long()
    evaluate_poisoning(train, x, y, x, y, rates=[0.1], attacks="label_flip")
    assert drawn[0] == drawn[1]
