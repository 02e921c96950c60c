import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, precision_score, recall_score
from sklearn.neighbors import KNeighborsClassifier

import torchstress as ts
from tests.support.tables import dated_table
from torchstress.security import evaluate_drift

pytestmark = pytest.mark.filterwarnings("ignore::torchstress.TorchstressWarning")
X, Y, DATES = dated_table()


def drift(x=X, y=Y, time=DATES, **options):
    return evaluate_drift(LogisticRegression(), x, y, time, **{"split": "2022-01-01", **options})


def test_scores_equal_scikit_learns_and_a_random_split_flatters():
    estimator, past = KNeighborsClassifier(), DATES.year == 2021
    result = evaluate_drift(estimator, X, Y, DATES, split="2022-01-01", expected_positive_rate=0.3)
    assert not hasattr(estimator, "classes_")
    model, quarters = estimator.fit(X[past], Y[past]), [~past & (DATES.quarter == q) for q in (1, 2, 3, 4)]
    for metric, score in (("precision", precision_score), ("recall", recall_score), ("f1", f1_score)):
        expected = [score(Y[rows], model.predict(X[rows]), zero_division=np.nan) for rows in quarters]
        assert list(result.scores(metric).values()) == pytest.approx(expected, nan_ok=True)
    assert result.aut == pytest.approx(np.trapezoid(expected) / 3)
    assert result.gap > 0.15
    assert result.constraints == {"C1": True, "C2": True, "C3": True}
    assert result.findings == ()


def test_a_training_function_string_labels_and_a_date_column_in_any_order():
    order = np.random.default_rng(0).permutation(len(X))
    table = X.assign(Seen=DATES.strftime("%d/%m/%Y")).iloc[order]
    labels = np.array(["goodware", "Malware"])[Y[order]]
    result = evaluate_drift(lambda x, y: LogisticRegression().fit(x, y).predict, table, labels, "seen", split=2022)
    assert result.scores() == pytest.approx(drift().scores())


def test_thin_periods_are_marked_and_bridged():
    month = np.where(DATES.year == 2022, DATES.month, 0)
    keep = (month != 2) & ~((month == 3) & (Y == 1)) & ~((month == 4) & (DATES.day > 12)) & (month < 6)
    with pytest.warns(ts.TorchstressWarning) as caught:
        result = drift(X[keep], Y[keep], DATES[keep], period="month", min_per_class=6)
    assert result.marks == {"2022-02": "empty", "2022-03": "one class", "2022-04": "few rows"}
    january, february, march, april, may = result.scores().values()
    assert np.isnan([february, march]).all()
    assert result.aut == pytest.approx((3 * (january + april) / 2 + (april + may) / 2) / 4)
    assert result.aut_unmarked == pytest.approx((january + may) / 2)
    assert any("thin-periods" in str(warning.message) for warning in caught)


def test_each_constraint_can_be_violated():
    assert drift().constraints == {"C1": True, "C2": True, "C3": None}
    assert drift(split=np.arange(len(X)) % 2 == 0).constraints["C1"] is False
    assert drift(expected_positive_rate=0.05).constraints["C3"] is False
    keep = (DATES.year == 2022) | ((DATES.month <= 6) == (Y == 1))
    assert drift(X[keep], Y[keep], DATES[keep]).constraints["C2"] is False


def test_repeated_rows_are_pointed_out():
    assert "repeated-rows" in [finding.code for finding in drift(X.round()).findings]


def test_xgboost_is_trained_on_string_labels():
    model = pytest.importorskip("xgboost").XGBClassifier(n_estimators=5, n_jobs=1)
    names = np.array(["legitimate", "attack"])[Y]
    assert evaluate_drift(model, X, names, DATES).scores() == evaluate_drift(model, X, Y, DATES).scores()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "2030-01-01"}, "no test rows"),
        ({"split": "01/02/2022"}, "ambiguous"),
        ({"period": "fortnight"}, "Unknown period"),
        ({"time": DATES[:5]}, "5 dates for 800"),
        ({"time": pd.Series(["01/02/2021"] * 800, name="seen")}, "'seen' has ambiguous"),
        ({"y": np.array(["x", "y"])[Y]}, "Pass positive"),
        ({"y": Y * (DATES.year == 2022)}, "only the class 0"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ts.InputError, match=message):
        drift(**options)


def test_a_period_without_a_precision_is_marked():
    result = evaluate_drift(lambda x, y: lambda rows: np.zeros(len(rows), int), X, Y, DATES, metric="precision")
    assert result.marks == dict.fromkeys(result.periods, "nothing flagged")


def test_a_single_score_is_the_positive_classes_and_one_for_the_other_is_refused():
    def scoring(label):
        def train(x, y):
            model = LogisticRegression().fit(x, y == label)
            return lambda rows: model.predict_proba(rows)[:, 1]

        return train

    labels, options = np.array(["web", "dga"])[Y], {"split": "2022-01-01", "positive": "dga"}
    assert evaluate_drift(scoring("dga"), X, labels, DATES, **options).scores() == drift().scores()
    with pytest.raises(ts.InputError, match="other way round"):
        evaluate_drift(scoring("web"), X, labels, DATES, **options)


def test_sparse_rows_stay_sparse():
    def train(x, y):
        model = LogisticRegression().fit(x.toarray(), y)
        return lambda rows: model.predict(rows.toarray())

    assert evaluate_drift(train, sparse.coo_matrix(X), Y, DATES, split="2022-01-01").scores() == drift().scores()


def test_a_metric_is_named_in_any_letter_case():
    result = drift(metric="Recall")
    assert result.scores("F1") == drift().scores()
    with pytest.raises(ts.InputError, match="Unknown metric 'auc'"):
        result.scores("auc")
