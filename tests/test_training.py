import copy

import numpy as np
import pytest

import fastbp as fb
from tests import twins
from tests.helpers import assert_close, assert_same_state


@pytest.fixture
def data(rng):
    x = rng.standard_normal((203, 5))
    return x, x[:, :3].argmax(1)


def make_trainer(optimizer=None, loss=None, hidden=()):
    net = fb.Network([fb.Dense(16), *hidden, fb.ReLU(), fb.Dense(3)], 5, np.float64, seed=0)
    return fb.Trainer(net, loss or fb.CrossEntropy(), optimizer or fb.Adam(0.02))


def fit(trainer, *arguments, **options):
    return trainer.fit(*arguments, **{"batch_size": 32, "progress": False, **options})


TERMS = [
    (fb.CrossEntropy(), lambda z, y: -(y * np.log(twins.softmax(z))).sum(-1)),
    (fb.BinaryCrossEntropy(), lambda z, y: np.logaddexp(0, z) - y * z),
    (fb.MSE(), lambda z, y: (z - y) ** 2),
    (fb.MAE(), lambda z, y: abs(z - y)),
    (fb.Huber(), lambda z, y: np.where(abs(z - y) < 1, (z - y) ** 2 / 2, abs(z - y) - 0.5)),
]


@pytest.mark.parametrize(("loss", "terms"), TERMS)
def test_losses_against_their_definitions(rng, dtype, loss, terms):
    z, y = rng.standard_normal((3, 2, 19)).astype(dtype), rng.dirichlet(np.ones(19), (3, 2))
    (value, gradient), exact = loss(z, y), z.astype(float)
    assert gradient.dtype == dtype
    assert_close(dtype(value), terms(exact, y).mean())
    assert_close(
        gradient, twins.finite_differences(lambda: terms(exact, y).mean(), exact), 1e-5 if dtype == np.float32 else 1e-7
    )


def test_sgd_and_adam_against_their_definitions(rng, dtype):
    nets = [fb.Network([fb.Dense(7, bias=False)], 5, dtype, seed=0) for _ in range(2)]
    sgd, adam = fb.SGD(0.1, momentum=0.9), fb.Adam(0.1)
    by_sgd = by_adam = nets[0].state_dict()["0.weight"].astype(float)
    velocity = mean = square = 0
    for t in range(1, 6):
        g = rng.standard_normal((5, 7))
        sgd.step(nets[0], {"0.weight": g})
        adam.step(nets[1], {"0.weight": g})
        velocity, mean, square = 0.9 * velocity + g, 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g * g
        by_sgd = by_sgd - 0.1 * velocity
        by_adam = by_adam - 0.1 * mean / (1 - 0.9**t) / (np.sqrt(square / (1 - 0.999**t)) + 1e-8)
    assert_close(nets[0].state_dict()["0.weight"], by_sgd)
    assert_close(nets[1].state_dict()["0.weight"], by_adam)


def test_fit_learns_and_evaluate_measures(data):
    trainer = make_trainer()
    history, (x, y) = fit(trainer, *data, epochs=20), data
    assert len(history["loss"]) == 20
    output, results = trainer.net.predict(x), trainer.evaluate(x, y)
    assert results["accuracy"] == np.mean(output.argmax(1) == y) > 0.95
    assert results["loss"] == pytest.approx(-np.log(twins.softmax(output)[np.arange(len(y)), y]).mean())
    assert list(make_trainer(loss=fb.MSE()).evaluate(x, output)) == ["loss"]


def test_fit_is_its_steps_and_trains_on_the_short_batch(data):
    hidden, schedule = [fb.BatchNorm(), fb.Dropout(0.2)], fb.CosineLR(10, warmup_steps=3)
    fitted, stepped, fed = (make_trainer(fb.Adam(0.02, schedule=schedule), hidden=hidden) for _ in range(3))
    batches = [(data[0][i : i + 32], data[1][i : i + 32]) for i in range(0, 203, 32)]
    losses = [np.average([stepped.step(*b) for b in batches], weights=[len(b[0]) for b in batches]) for _ in range(2)]
    assert fit(fitted, *data, epochs=2, shuffle=False)["loss"] == pytest.approx(losses, rel=1e-14)
    assert fit(fed, lambda: iter(batches), epochs=2)["loss"] == pytest.approx(losses, rel=1e-14)
    assert_same_state(fitted.net.state_dict(), stepped.net.state_dict())
    assert_same_state(fed.net.state_dict(), stepped.net.state_dict())
    assert fitted.evaluate(batches) == pytest.approx(fitted.evaluate(*data))


def test_repeated_steps_notice_every_change(data):
    (x, y), repeated, fresh = data, make_trainer(), make_trainer()
    changes = [
        lambda t: None,
        lambda t: setattr(t.optimizer, "lr", 0.5),
        lambda t: setattr(t.optimizer, "weight_decay", 0.5),
        lambda t: t.net.freeze(0),
        lambda t: t.net.unfreeze(),
        lambda t: t.net.predict(np.ones((5000, 5))),
        lambda t: fb.set_num_threads(2),
    ]
    for change in changes:
        for start in (0, 20, 40):
            rows = slice(start, start + 20)
            assert repeated.step(x[rows], y[rows]) == fresh.step(x[rows].tolist(), y[rows].tolist())
        change(repeated)
        change(fresh)
    repeated.step(x[:20], y[:20])
    with pytest.raises(ValueError, match="a whole label"):
        repeated.step(x[:20], y[:20] + 1)
    with pytest.raises(FloatingPointError, match="row 0 of x"):
        repeated.step(x[:20] * np.nan, y[:20])


def test_shuffling_visits_every_row_once_and_keeps_the_same_rows_out(data):
    seen = []

    def spy(output, y):
        seen.extend(y.tolist())
        return 0.0, np.zeros_like(output)

    trainer = make_trainer(loss=spy)
    for _ in range(2):
        fit(trainer, data[0], np.arange(203), validation=0.2)
    first, second = seen[:203], seen[203:]
    assert sorted(first) == sorted(second) == list(range(203))
    assert first[:162] != second[:162]
    assert first[162:] == second[162:] != list(range(162, 203))


def test_a_python_function_trains_as_the_built_in_loss_does(data):
    def cross_entropy(z, y):
        probabilities, truth = twins.softmax(z), np.eye(3)[y]
        return -np.log(probabilities[truth == 1]).mean(), (probabilities - truth) / len(z)

    own, built_in = (fit(make_trainer(loss=loss), *data, epochs=3) for loss in (cross_entropy, None))
    assert own["loss"] == pytest.approx(built_in["loss"], rel=1e-10)


def test_sample_weights_count_as_repeats(rng, data):
    (x, y), counts = data, rng.integers(3, size=203)
    weighted, repeated = (make_trainer(loss=fb.CrossEntropy(weight=[1, 2, 3])) for _ in range(2))
    history = fit(weighted, x, y, sample_weight=counts, batch_size=1000, epochs=3)
    expected = fit(repeated, x.repeat(counts, 0), y.repeat(counts), batch_size=1000, epochs=3)
    assert history["loss"] == pytest.approx(expected["loss"], rel=1e-10)
    assert weighted.step(x, y, np.zeros(203)) == 0


def test_metrics_see_a_whole_pass(data):
    history = fit(make_trainer(), *data, validation=data, metrics={"accuracy": "accuracy", "rows": lambda z, y: len(z)})
    assert list(history) == ["loss", "accuracy", "rows", "val_loss", "val_accuracy", "val_rows", "lr"]
    assert history["rows"] == history["val_rows"] == [203]
    assert 1 / 3 < history["accuracy"][0] < history["val_accuracy"][0]


def test_early_stopping_restores_the_best_weights(data):
    trainer, contrary = make_trainer(), (data[0], (data[1] + 1) % 3)
    history = fit(trainer, *data, epochs=50, validation=contrary, early_stopping=3)
    assert len(history["loss"]) == history.best_epoch + 4 < 50
    assert trainer.evaluate(*contrary)["loss"] == min(history["val_loss"])


def test_a_callback_can_stop_the_fit_and_a_plateau_lowers_the_rate(data):
    schedule = fb.ReduceLROnPlateau(factor=0.5, patience=0)
    trainer = make_trainer(fb.SGD(0, schedule=schedule))
    history = fit(trainer, *data, epochs=9, callback=lambda _, history: len(history["loss"]) == 3)
    assert (len(history["loss"]), trainer.epochs, schedule(0)) == (3, 3, 0.25)


def test_any_function_is_a_schedule_and_settings_can_change():
    net, optimizer = fb.Network([fb.Dense(1, bias=False)], 1, np.float64), fb.SGD(2, schedule=lambda step: 10**step)
    net.load_state_dict({"0.weight": [[0]]})
    for _ in range(3):
        optimizer.step(net, {"0.weight": [[1]]})
    assert net.state_dict()["0.weight"] == -222
    optimizer.lr, optimizer.schedule, optimizer.weight_decay = 1, None, 0.5
    optimizer.step(net, {"0.weight": [[0]]})
    assert net.state_dict()["0.weight"] == -111


def test_the_progress_bar_and_the_plot(data, capsys, tmp_path):
    import matplotlib

    matplotlib.use("agg")
    history = make_trainer().fit(*data, epochs=2, validation=0.2)
    assert "epoch 2/2: 100%" in capsys.readouterr().err
    figure = history.plot(tmp_path / "history.png")
    assert [[line.get_ydata().tolist() for line in panel.lines] for panel in figure.axes] == [
        [history["loss"], history["val_loss"]],
        [history["val_accuracy"]],
        [history["lr"]],
    ]
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("hidden", [[], [fb.BatchNorm()]])
def test_a_bad_step_changes_nothing_and_names_its_row(data, hidden):
    (x, y), trainer, twin = data, make_trainer(hidden=hidden), make_trainer(hidden=hidden)
    fit(twin, x[:96], y[:96], shuffle=False)
    x[100, 2] = np.nan
    with pytest.raises(FloatingPointError, match="at step 4, which was not taken: row 100 of x"):
        fit(trainer, x, y, shuffle=False)
    assert trainer.step(x[:32], y[:32]) == twin.step(x[:32], y[:32])
    assert_same_state(trainer.net.state_dict(), twin.net.state_dict())


def test_a_bad_gradient_changes_nothing_and_is_named(data):
    trainer = make_trainer(loss=lambda z, y: (0.0, np.full(z.shape, np.inf)), hidden=[fb.BatchNorm()])
    before = trainer.net.state_dict()
    with pytest.raises(FloatingPointError, match=r"the gradient of 3\.bias is not finite"):
        trainer.step(*data)
    gradients = {name: np.ones_like(value) for name, value in before.items() if "running" not in name}
    with pytest.raises(FloatingPointError, match=r"the gradient of 0\.bias is not finite"):
        trainer.optimizer.step(trainer.net, gradients | {"0.bias": np.full(16, np.nan)})
    assert_same_state(trainer.net.state_dict(), before)


def test_profile_accounts_for_the_arithmetic_and_leaves_the_trainer_alone(data):
    trainer = make_trainer()
    before, report = copy.deepcopy(trainer), fb.profile(trainer, *data, seconds=0)
    assert sum(entry.flops for entry in report.entries) == 2 * 203 * (2 * 5 * 16 + 3 * 16 * 3)
    assert ("2 (Dense)", "backward", "direct", ("multiply", "hadamard")) in [
        (entry.layer, entry.phase, entry.algorithm, entry.kernels) for entry in report.entries
    ]
    assert "GFLOP/s" in str(report)
    assert trainer.step(*data) == before.step(*data)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t, x, y: fb.Trainer(fb.Network([fb.Softmax()], 3), fb.CrossEntropy(), fb.SGD()), "final Softmax"),
        (lambda t, x, y: fb.Trainer(fb.Network([fb.Sigmoid()], 3), fb.BinaryCrossEntropy(), fb.SGD()), "final Sigmoid"),
        (lambda t, x, y: fb.Trainer(t.net, fb.MSE, fb.SGD()), "loss must be"),
        (lambda t, x, y: t.step(x, y[:-1]), "203 rows, one for each sample, got 202"),
        (lambda t, x, y: t.step(x[:0], y[:0]), "no rows"),
        (lambda t, x, y: t.step(x, x[:, :2]), r"labels \(203,\) or probabilities \(203, 3\)"),
        (lambda t, x, y: t.step(x, y, -np.ones(203)), "row 0: expected a finite weight"),
        (lambda t, x, y: t.fit(x), "a lone ndarray"),
        (lambda t, x, y: t.fit(iter([(x, y)]), epochs=2), "empty after one epoch"),
        (lambda t, x, y: t.fit([(x[:, :4], y)], progress=False), "batch 0: expected x of shape"),
        (lambda t, x, y: t.fit(x, y, batch_size=0), "batch_size must be"),
        (lambda t, x, y: t.fit(x, y, validation=(x, y + 1)), "validation: y, row"),
        (lambda t, x, y: t.fit(x, y, validation=0.001), "leaves one of the two sets empty"),
        (lambda t, x, y: t.fit(x, y, early_stopping=2), "pass validation="),
        (lambda t, x, y: t.fit(x, y, metrics=["kappa"]), "a metric, unless it is a function .* must be one of"),
        (lambda t, x, y: t.optimizer.step(t.net), "no gradients yet"),
        (lambda t, x, y: setattr(t.optimizer, "lr", -1), "lr must be"),
        (lambda t, x, y: fb.Trainer(t.net, fb.CrossEntropy([1, 2]), fb.SGD()).step(x, y), "3 numbers in weight"),
        (lambda t, x, y: fb.Trainer(t.net, lambda z, y: 0.0, fb.SGD()).step(x, y), r"\(value, grad_output\)"),
        (lambda t, x, y: fb.BinaryCrossEntropy()([[0.0]], [-1]), "a target from 0 to 1"),
    ],
)
def test_bad_calls_change_no_weight(data, call, message):
    trainer = make_trainer()
    before = trainer.net.state_dict()
    with pytest.raises(ValueError, match=message):
        call(trainer, *data)
    assert_same_state(trainer.net.state_dict(), before)
