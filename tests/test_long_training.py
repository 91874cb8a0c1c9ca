"""Checkpoints, the weight average, `on_step`, parameter groups and the optimizer's state."""

import copy
import pickle
import shutil

import numpy as np
import pytest

import fastbp as fb
from tests.helpers import ROOT, assert_close, assert_same_state, own_names_in_pickle

X = np.random.default_rng(0).standard_normal((60, 5))
Y = X[:, :3].argmax(1)


def new_trainer(seed=0, width=8, **options):
    net = fb.Network([fb.Dense(width), fb.BatchNorm(), fb.ReLU(), fb.Dropout(0.2), fb.Dense(3)], 5, seed=seed)
    schedule = fb.ReduceLROnPlateau(0.5, patience=0, threshold=0.1)
    optimizer = fb.AdamW(0.05, schedule=schedule, groups={"*.bias": {"weight_decay": 0, "betas": (0.5, 0.9)}})
    return fb.Trainer(net, fb.CrossEntropy() + fb.Focal() / 2, optimizer, **{"ema": 0.9} | options)


def fit(trainer, epochs, **options):
    return trainer.fit(X, Y, epochs, 16, validation=0.2, progress=False, metrics=["f1", "auc"], **options)


def assert_same_training(first, second):
    assert_same_state(first.net.state_dict(), second.net.state_dict())
    assert_same_state(first.averaged.state_dict(), second.averaged.state_dict())
    assert_same_state(*(each.optimizer.state_dict(each.net) for each in (first, second)))


def meddle(trainer, history):
    trainer.optimizer.lr *= 0.9
    if trainer.epochs == 2:
        trainer.net.freeze(0)


def crash_at(step):
    def on_step(trainer, loss):
        if trainer.steps == step:
            raise OSError

    return on_step


@pytest.mark.parametrize("options", [{"callback": meddle}, {"early_stopping": 2}], ids=["callback", "stopping"])
@pytest.mark.parametrize("step", [2, 8, 10])
def test_the_same_script_goes_on_from_its_checkpoint_bit_for_bit(tmp_path, step, options):
    path, whole = tmp_path / "run.safetensors", new_trainer()
    history = fit(whole, 12, **options)
    with pytest.raises(OSError):  # noqa: PT011
        fit(new_trainer(), 12, checkpoint=path, on_step=crash_at(step), **options)
    for seed in (0 if step < 3 else 1, 2):  # the last run has nothing left to do
        again = new_trainer(seed)
        assert fit(again, 12, checkpoint=path, **options) == history
        assert again.history.best_epoch == history.best_epoch
        assert_same_training(again, whole)
    assert fb.Trainer.load(path).epochs == whole.epochs


def test_two_stages_share_a_checkpoint(tmp_path):
    def script(**options):
        trainer = new_trainer()
        trainer.net.freeze(0)
        fit(trainer, 2, checkpoint=options.get("checkpoint"))
        trainer.net.unfreeze()
        trainer.optimizer.lr = 0.01
        fit(trainer, 5 if options else 3, **options)
        return trainer

    with pytest.raises(OSError):  # noqa: PT011
        script(checkpoint=tmp_path / "run", on_step=crash_at(11))
    assert_same_training(script(checkpoint=tmp_path / "run"), script())


@pytest.mark.parametrize(("change", "part"), [({"width": 9}, "network"), ({"ema": None}, "weight average")])
def test_the_checkpoint_of_another_job_is_left_alone(tmp_path, change, part):
    fit(new_trainer(), 1, checkpoint=(path := tmp_path / "run"))
    content = path.read_bytes()
    with pytest.raises(ValueError, match=f"checkpoint's {part} differs"):
        fit(new_trainer(**change), 2, checkpoint=path)
    assert path.read_bytes() == content


@pytest.mark.parametrize("epochs", [2, 5])
def test_a_checkpoint_of_other_data_is_refused(tmp_path, epochs):
    fit(new_trainer(), 2, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="checkpoint's data differs"):
        new_trainer().fit(X[1:], Y[1:], epochs, checkpoint=tmp_path / "run")


@pytest.mark.parametrize(
    ("change", "part"),
    [
        (lambda trainer: setattr(trainer.optimizer, "lr", 1), "learning rate"),
        (lambda trainer: setattr(trainer.optimizer, "weight_decay", 0.7), "optimizer"),
        (lambda trainer: trainer.net.freeze(0), "set of frozen layers"),
    ],
)
def test_new_settings_need_epochs_to_apply_to(tmp_path, change, part):
    fit(new_trainer(), 2, checkpoint=tmp_path / "run")
    change(trainer := new_trainer())
    with pytest.raises(ValueError, match=f"checkpoint's {part} differs"):
        fit(trainer, 2, checkpoint=tmp_path / "run")
    assert len(fit(trainer, 3, checkpoint=tmp_path / "run")["loss"]) == 3


def test_a_stage_that_would_train_nothing_is_refused(tmp_path):
    fit(trainer := new_trainer(), 2)
    with pytest.raises(ValueError, match="pass epochs=4"):
        fit(trainer, 2, checkpoint=tmp_path / "run")


def test_a_checkpoint_loads_as_the_network_that_fit_left(tmp_path, capsys):
    trainer, path = new_trainer(), tmp_path / "run"
    history = trainer.fit(X, Y, 30, validation=(X, (Y + 1) % 3), early_stopping=2, checkpoint=path)
    assert history.best_epoch < trainer.epochs - 1
    assert_same_state(fb.load(path).state_dict(), trainer.net.state_dict())
    longer = new_trainer().fit(X, Y, 31, checkpoint=path)
    assert f"run: epoch {trainer.epochs} is done" in capsys.readouterr().err
    assert {len(values) for values in longer.values()} == {31}


def test_a_regressions_metric_is_refused_on_logits():
    with pytest.raises(ValueError, match="mae is for regression"):
        new_trainer().evaluate(X, Y, metrics=["mae"])


def through_a_file(trainer, folder):
    trainer.save(folder / "trainer")
    return fb.Trainer.load(folder / "trainer")


@pytest.mark.parametrize(
    "copied", [through_a_file, lambda t, _: pickle.loads(pickle.dumps(t)), lambda t, _: copy.deepcopy(t)]
)
def test_on_step_stops_a_fit_that_a_copy_then_finishes(tmp_path, copied):
    whole, stopped, losses = new_trainer(), new_trainer(), []
    history = fit(whole, 1)
    assert fit(stopped, 1, on_step=lambda _, loss: losses.append(loss) or len(losses) == 2)["loss"] == []
    assert own_names_in_pickle(stopped) == {"fastbp.unpickled"}
    resumed = copied(stopped, tmp_path)
    assert fit(resumed, 1, on_step=lambda _, loss: losses.append(loss)) == history
    assert np.mean(losses) == pytest.approx(history["loss"][0])
    assert_same_training(resumed, whole)


def test_the_history_has_each_epochs_last_rate():
    trainer = fb.Trainer(fb.Network([fb.Dense(3)], 5), fb.CrossEntropy(), fb.SGD(0.5, schedule=fb.StepLR(1, 0.5)))
    assert trainer.fit(X, Y, 2, 20, progress=False)["lr"] == [0.5**3, 0.5**6]


def test_the_average_follows_frozen_weights_and_a_failed_step_leaves_it():
    trainer = new_trainer(ema=0.5)
    trainer.step(X, Y)
    trainer.step(X, Y)
    trainer.net.freeze(0)
    before = trainer.averaged.state_dict()
    with pytest.raises(FloatingPointError):
        trainer.step(X * np.nan, Y)
    trainer.step(X, Y)
    for name, array in trainer.net.state_dict().items():
        assert_close(trainer.averaged.state_dict()[name], (array + before[name]) / 2)


def test_an_optimizers_state_moves_to_another_and_a_wrong_one_changes_nothing():
    first, second = new_trainer(), new_trainer()
    first.step(X, Y)
    for _ in range(3):
        second.step(X, Y)
    state, own = (each.optimizer.state_dict(each.net) for each in (first, second))
    with pytest.raises(ValueError, match=r"mean/0\.bias is missing"):
        second.optimizer.load_state_dict(second.net, {key: a for key, a in state.items() if key != "mean/0.bias"})
    assert_same_state(second.optimizer.state_dict(second.net), own)
    second.optimizer.load_state_dict(second.net, state)
    gradients = first.net.gradients()
    second.net.load_state_dict(first.net.state_dict())
    for each in (first, second):
        each.optimizer.step(each.net, gradients)
    assert_same_state(first.net.state_dict(), second.net.state_dict())


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"steam.*": {"lr": 0}}, "matches none of the parameters"),
        ({"*": {"momentum": 0}}, "may set lr, betas, eps, weight_decay, but not 'momentum'"),
        ({"*": {"lr": -1}}, "lr must be"),
        ([{"params": []}], "groups must be a dict"),
    ],
)
def test_bad_groups(groups, message):
    with pytest.raises(ValueError, match=message):
        fb.Trainer(fb.Network([fb.Dense(3)], 5), fb.CrossEntropy(), fb.Adam(groups=groups)).step(X, Y)


@pytest.mark.parametrize(("init", "bound"), [("he", (6 / 72) ** 0.5), ("glorot", (6 / 522) ** 0.5), ("zeros", 0)])
def test_initial_weights(init, bound):
    weight, bias = fb.Network([fb.Conv2d(50, 3, init=init)], (4, 4, 8), seed=0).state_dict().values()
    assert (-weight.min(), weight.max(), abs(bias).max()) == pytest.approx((bound, bound, 0), 0.01)


@pytest.mark.parametrize("units", [3, 20])
def test_orthogonal_weights(units):
    weight = fb.Network([fb.Dense(units, init="orthogonal")], 8).state_dict()["0.weight"]
    assert_close(np.linalg.svdvals(weight), np.ones(min(units, 8)))


def test_weights_from_a_function_load_without_it(tmp_path):
    fb.Network([fb.Dense(2, init=lambda shape, rng: np.full(shape, 7))], 3).save(tmp_path / "net")
    assert (fb.load(tmp_path / "net").state_dict()["0.weight"] == 7).all()
    with pytest.raises(ValueError, match="init must give finite numbers of the shape"):
        fb.Network([fb.Dense(2, init=lambda shape, rng: np.ones(2))], 3)


def test_a_channel_count_from_pytorch_is_refused():
    with pytest.raises(ValueError, match=r"write GroupNorm\(8\)"):
        fb.GroupNorm(8, 64)


def test_an_optimizer_takes_its_own_state_while_its_only_momentum_is_frozen():
    net, optimizer = fb.Network([fb.Dense(2), fb.Dense(3)], 5), fb.SGD(groups={"0.*": {"momentum": 0.9}})
    net.freeze(0)
    fb.Trainer(net, fb.CrossEntropy(), optimizer).step(X, Y)
    optimizer.load_state_dict(net, state := optimizer.state_dict(net))
    assert_same_state(optimizer.state_dict(net), state)


def test_the_order_of_a_sum_of_losses_does_not_change_its_mean_over_batches(rng):
    net, z, y = fb.Network([fb.Scale()], (4, 2), np.float64), rng.normal(size=(8, 4, 2)), rng.integers(2, size=(8, 4))
    y[:4, 1:] = -100
    batches = [(z[:4], y[:4]), (z[4:], y[4:])]
    for loss in (fb.CrossEntropy() + fb.Dice(), fb.Dice() + fb.CrossEntropy()):
        expected = np.average([loss(*batch)[0] for batch in batches], weights=[4, 16])
        assert fb.Trainer(net, loss, fb.SGD()).evaluate(batches)["loss"] == pytest.approx(expected)


def fit_with_many_parts(epochs, checkpoint):
    def model(ids):
        volume = fb.Embedding(7, 8, padding_idx=0)(ids).reshape(-1, 2, 2, 5, 2)
        layers = [
            *(fb.RandomFlip(), fb.RandomCrop(1), fb.Conv3d(4, 3, padding=1, padding_mode="circular", init="he")),
            *(fb.GroupNorm(2), fb.PReLU(4), fb.ConvTranspose3d(4, 2, stride=2), fb.InstanceNorm(), fb.Mish()),
            *(fb.MaxPool3d(2, 1), fb.AvgPool3d(2, 1), fb.Resize(3, "linear"), fb.AdaptiveAvgPool(2)),
            *(fb.Residual([fb.Hardswish(), fb.Scale(), fb.DropPath(0.1)]), fb.Reshape((8, 4))),
            *(fb.Conv1d(4, 2, padding="causal"), fb.SELU(), fb.ConvTranspose1d(4, 2), fb.ChannelDropout(0.1)),
            *(fb.ReLU6(), fb.Hardtanh(-2, 2), fb.Hardsigmoid(), fb.GlobalMaxPool(), fb.RMSNorm(), fb.Dense(3)),
        ]
        return fb.Sequential(layers)(volume)

    loss = fb.CrossEntropy(ignore_index=9) + 0.5 * fb.Dice() + fb.Focal()
    optimizer = fb.AdamW(0.01, groups={"*.bias": {"weight_decay": 0}})
    trainer = fb.Trainer(fb.Network(model, 5, np.float64, seed=0), loss, optimizer, ema=0.9)
    ids = np.arange(300).reshape(60, 5) ** 2 % 7
    return trainer.fit(ids, np.arange(60) % 3, epochs, 16, validation=0.2, early_stopping=9, checkpoint=checkpoint)


def test_a_checkpoint_that_an_earlier_version_saved_goes_on(tmp_path):
    path = shutil.copy(ROOT / "tests/saved/format-2-checkpoint.safetensors", tmp_path / "run")
    assert fb.Trainer.load(path).epochs == 2
    assert_close(fit_with_many_parts(3, path)["val_loss"], fit_with_many_parts(3, None)["val_loss"])
