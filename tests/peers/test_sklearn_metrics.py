import numpy as np
import pytest

import fastbp as fb

metrics = pytest.importorskip("sklearn.metrics")


@pytest.mark.parametrize("weights", [None, np.arange(30.0)])
@pytest.mark.parametrize("name", ["r2_score", "mean_absolute_percentage_error"])
def test_scikit_learns_metrics_get_their_arguments(rng, name, weights):
    x, y, metric = rng.random((30, 2)), rng.random(30), getattr(metrics, name)
    trainer = fb.Trainer(fb.Network([fb.Dense(1)], 2, np.float64, seed=0), fb.MSE(), fb.SGD())
    expected = metric(y, trainer.net.predict(x), sample_weight=weights)
    assert trainer.evaluate(x, y, weights, metrics=[metric])[name] == pytest.approx(expected)
