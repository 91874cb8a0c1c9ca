import copy
import json
import os
import pickle
import random

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import fastbp as fb
from fastbp import files
from tests.helpers import ROOT, assert_close, assert_same_state
from tests.networks import LAYERS

X = np.sin(np.arange(21 * 6 * 6 * 2.0)).reshape(21, 6, 6, 2)
Y = np.arange(21) % 3


def trained(optimizer=None, dtype=np.float32):
    layers = [fb.Rescale([0.5, 2]), fb.Conv2d(3, 3, padding="same", bias=False), fb.BatchNorm(), fb.LeakyReLU(0.2)]
    layers += [fb.Residual([fb.Concat([fb.Dense(1)], [fb.Dense(2)])]), fb.MaxPool2d(2), fb.Flatten(), fb.Dropout(0.2)]
    net = fb.Network([*layers, fb.Dense(3)], (6, 6, 2), dtype, seed=0)
    optimizer = optimizer or fb.AdamW(0.01, clip_norm=1, schedule=fb.CosineLR(50, 5))
    trainer = fb.Trainer(net, fb.CrossEntropy([1, 2, 1], 0.1), optimizer)
    net.freeze("4.body.0.branches.1")
    carry_on(trainer)
    return trainer


def carry_on(trainer):
    return trainer.fit(X, Y, epochs=3, batch_size=8, validation=0.2, progress=False)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize(("layer", "shape"), LAYERS, ids=str)
def test_every_layer_survives_a_file(rng, path, layer, shape):
    net, x = fb.Network([layer], shape), rng.standard_normal((6, *shape))
    net.save(path)
    np.testing.assert_array_equal(fb.load(path).predict(x), net.predict(x))


@pytest.mark.parametrize(
    "optimizer",
    [
        fb.SGD(0.01, 0.9, nesterov=True, schedule=fb.StepLR(4)),
        fb.Adam(schedule=fb.ReduceLROnPlateau(0.5, patience=1, threshold=0.5)),
        fb.RMSprop(momentum=0.5, centered=True, schedule=fb.OneCycleLR(30)),
        None,
    ],
)
def test_training_resumes_bit_for_bit(path, dtype, optimizer):
    trainer = trained(copy.deepcopy(optimizer), dtype)
    trainer.save(path)
    copies = fb.Trainer.load(path), pickle.loads(pickle.dumps(trainer)), copy.deepcopy(trainer)
    assert all(each.net.frozen == trainer.net.frozen for each in copies)
    for each in (trainer, *copies):
        each.net.unfreeze()
    history = carry_on(trainer)
    for each in copies:
        assert carry_on(each) == history
        assert_same_state(each.net.state_dict(), trainer.net.state_dict())


def test_a_trainers_file_holds_a_network_but_not_the_other_way_round(path):
    trainer = trained()
    trainer.save(path)
    assert_same_state(fb.load(path).state_dict(), trainer.net.state_dict())
    trainer.net.save(path)
    assert_same_state(
        dict(sorted(safetensors.numpy.load_file(path).items())), dict(sorted(trainer.net.state_dict().items()))
    )
    with pytest.raises(ValueError, match="holds no trainer"):
        fb.Trainer.load(path)


@pytest.mark.parametrize("version", range(1, files.FORMAT_VERSION + 1))
def test_a_file_of_each_format_version_opens_and_resumes(version):
    """Each file is `trained(dtype=np.float64)`, saved by the first commit with that format."""
    trainer, folder = fb.Trainer.load(ROOT / f"tests/saved/format-{version}.safetensors"), ROOT / "tests/saved"
    expected = json.loads((folder / f"format-{version}.json").read_text())
    assert_close(trainer.net.predict(X[:2]), expected["predictions"])
    assert_close(trainer.step(X, Y), expected["losses"][0])
    assert_close(trainer.step(X, Y), expected["losses"][1])


def test_a_pickle_from_the_first_release_opens_and_resumes():
    """It names classes by their modules, so those must stay where they are."""
    trainer = pickle.loads((ROOT / "tests/saved/trainer.pickle").read_bytes())
    expected = json.loads((ROOT / "tests/saved/format-1.json").read_text())
    assert_close([trainer.step(X, Y), trainer.step(X, Y)], expected["losses"])


def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    fb.Network([fb.Dense(2)], 3).save(path)
    old = path.read_bytes()

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        fb.Network([fb.Dense(9)], 3).save(path)
    assert path.read_bytes() == old
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_links_and_permissions(path):
    link = path.with_name("latest")
    path.touch(0o600)
    link.symlink_to(path)
    fb.Network([fb.Dense(2)], 3).save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, fb.load(path).output_shape) == (True, 0o600, (2,))


def rewrite(path, **metadata):
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata() | metadata
    path.write_bytes(safetensors.numpy.save(safetensors.numpy.load(path.read_bytes()), metadata))


def network_of(layers, input_shape=(3,)):
    network = {"layers": layers, "input_shape": input_shape, "dtype": "float32", "frozen": [], "random_state": [0, 0]}
    return json.dumps({"network": network})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-5]), "truncated"),
        (lambda path: path.write_bytes(pickle.dumps({})), "not a safetensors file"),
        (lambda path: safetensors.numpy.save_file({"w": np.ones(3)}, path), "fastbp did not write it"),
        (lambda path: rewrite(path, fastbp_format="999"), "newer than this fastbp"),
        (lambda path: rewrite(path, fastbp="[" * 100_000), "nested too deeply"),
        (lambda path: rewrite(path, fastbp=" " * 2**23 + "{}"), "over the limit"),
        (lambda path: rewrite(path, fastbp=network_of([{"type": "eval", "settings": {}}])), "does not know"),
        (
            lambda path: rewrite(path, fastbp=network_of([{"type": "Dense", "settings": {"units": 2**16}}], [2**16])),
            "shape",
        ),
    ],
)
def test_a_bad_file_says_what_is_wrong(path, damage, message):
    fb.Network([fb.Dense(2)], 3).save(path)
    damage(path)
    with pytest.raises(ValueError, match=f"cannot load .*{message}"):
        fb.load(path)


def test_a_damaged_description_loads_or_raises_value_error(path):
    trained().save(path)
    with safetensors.safe_open(path, "np") as file:
        text, chance, refused = file.metadata()["fastbp"], random.Random(0), 0
    junk = [None, True, -1, 0, 2, 2**40, 10**400, 0.5, float("nan"), "", "same", [], [[]], [1, 2, 3], {}, {"custom": 1}]
    junk += [{"type": name, "settings": {}} for name in fb.parts.Part.built_in]

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    for _ in range(3000):
        description = json.loads(text)
        node, key = chance.choice(list(places(description)))
        node[key] = chance.choice(junk)
        rewrite(path, fastbp=json.dumps(description))
        try:
            fb.Trainer.load(path)
        except ValueError:
            refused += 1
    assert refused > 2000
