from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from models.analysis.costs import Choices
from models.analysis.labelled import Rate, Scored
from models.images.datasets import Labelled


def scored(scores, defective, reason=None):
    return [Scored(Labelled(Path(), defective, ()), score, "pass", reason) for score in scores]


@given(st.integers(0, 200), st.integers(0, 200))
def test_an_interval_is_the_exact_one(count, rest):
    expected = binomtest(count, count + rest + 1).proportion_ci(0.95)
    assert Rate(count, count + rest + 1).interval == pytest.approx(tuple(expected), abs=1e-6)


@given(st.integers(0, 1000), st.floats(0.1, 1e4))
def test_no_threshold_is_cheaper_and_dearer_escapes_never_raise_it(seed, cost):
    rng = np.random.default_rng(seed)
    rows = scored(rng.normal(2, 2, 15).round(1), True) + scored(rng.normal(size=10).round(1), False)
    choices = Choices(rows, rng.normal(size=20).tolist())
    best = choices.cheapest(cost, 0.01)
    others = (choices.at(threshold).cost(cost, 0.01) for threshold in np.linspace(-8, 12, 200))
    assert best.cost(cost, 0.01) <= min(others) + 1e-12
    assert choices.cheapest(10 * cost, 0.01).threshold <= best.threshold
    assert max(choice.caught.count for choice in choices.spread()) == 15


def test_an_uninspectable_part_is_stopped_at_any_threshold():
    choices = Choices(scored([1, 5], True) + scored([0], True, "too dark"), [0.0, 0.5])
    assert choices.at(100).caught == Rate(1, 3)
    assert choices.cheapest(100, 0.01).threshold == 0.75
