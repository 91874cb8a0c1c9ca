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
from fastbp.model import records
from fastbp.network import files
from fastbp.support.components import Component
from tests.helpers import (
    ROOT,
    assert_close,
    assert_same_state,
    needs_linux,
    needs_posix,
    own_names_in_pickle,
    run_python,
)
from tests.networks import LAYERS

X = np.sin(np.arange(21 * 6 * 6 * 2.0)).reshape(21, 6, 6, 2)
Y = np.arange(21) % 3
PAIRS = {"image": X, "index": Y}


def trained(optimizer=None, dtype=np.float32):
    layers = [fb.Rescale([0.5, 2]), fb.Conv2d(3, 3, padding="same", bias=False), fb.BatchNorm(), fb.LeakyReLU(0.2)]
    layers += [fb.Residual([fb.Concat([fb.Dense(1)], [fb.Dense(2)])]), fb.MaxPool2d(2), fb.Flatten(), fb.Dropout(0.2)]
    net = fb.Network([*layers, fb.Dense(3)], (6, 6, 2), dtype, seed=0)
    optimizer = optimizer or fb.AdamW(0.01, clip_norm=1, schedule=fb.CosineLR(50, 5))
    trainer = fb.Trainer(net, fb.CrossEntropy([1, 2, 1], 0.1), optimizer)
    net.freeze("4.body.0.branches.1")
    carry_on(trainer)
    return trainer


def with_every_op():
    def function(image, index):
        shared = fb.Sequential([fb.Conv2d(2, 3, padding=1), fb.BatchNorm(), fb.ReLU()], name="shared")
        h = np.concatenate([shared(image), shared(image[:, ::-1])], -1).transpose(0, 2, 1, 3)
        h = np.pad(h.max(1), [(0, 0), (1, 0), (0, 0)]).reshape(-1, 28) @ fb.Parameter(np.eye(28, 3))
        h = np.tanh(h + [1, 2, 3] * fb.noise_like(h)) - fb.stop_gradient(np.take_along_axis(h, index[:, None], 1))
        return {"logits": inner(h), "scale": fb.Parameter([1.0], "scale")}

    def loss(output, y):
        return (output["logits"].sum(1) * output["scale"][:, 0] - y) ** 2

    inner = fb.Network([fb.Dense(3)], 3, seed=0)
    net = fb.Network(function, {"image": (6, 6, 2), "index": ()}, np.float64, seed=0)
    trainer = fb.Trainer(net, fb.Loss(loss), fb.Adam(0.01))
    trainer.step(PAIRS, Y)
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


@pytest.mark.parametrize(("name", "version"), [("trainer", 1), ("format-2", 2)])
def test_a_pickle_of_each_format_version_opens_and_resumes(name, version):
    """That of format 1 names classes by their modules, so those must stay where they are."""
    trainer = pickle.loads((ROOT / f"tests/saved/{name}.pickle").read_bytes())
    expected = json.loads((ROOT / f"tests/saved/format-{version}.json").read_text())
    assert_close([trainer.step(X, Y), trainer.step(X, Y)], expected["losses"])


def test_a_saved_graph_with_every_op_opens_and_resumes():
    """It is `with_every_op()`, saved by the first commit with format 2."""
    trainer = fb.Trainer.load(ROOT / "tests/saved/format-2-graph.safetensors")
    expected = json.loads((ROOT / "tests/saved/format-2.json").read_text())
    assert_close([trainer.step(PAIRS, Y), trainer.step(PAIRS, Y)], expected["graph's losses"])


def test_with_every_op_has_every_op():
    """No function can write a broadcast: a model adds it to an output that is no batch."""
    graph = with_every_op().net.to_record()[0]["network"]["graph"]
    assert {node["op"] for node in graph["nodes"]} | {"broadcast"} == {*records.OPS, "constant", "layer", "parameter"}


@pytest.mark.parametrize("make", [trained, with_every_op])
def test_a_pickle_names_nothing_private(make):
    trainer = make()
    assert own_names_in_pickle((trainer, trainer.net.layers, trainer.history)) == {"fastbp.unpickled"}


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


@needs_posix
def test_saving_keeps_links_and_permissions(path):
    link = path.with_name("latest")
    path.touch(0o600)
    link.symlink_to(path)
    fb.Network([fb.Dense(2)], 3).save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, fb.load(path).output_shape) == (True, 0o600, (2,))


def rewrite(path, **metadata):
    """Without the checksum, so that the other checks get their turn."""
    metadata = {"fastbp_format": "1"} | metadata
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


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda graph: graph["nodes"][0].update(inputs=[1]), "a number in the graph"),  # its own result
        (lambda graph: graph["nodes"][0].update(op="eval"), "an operation"),
        (lambda graph: graph.update(nodes=graph["nodes"] * 100_001), "100,000 operations"),
        (lambda graph: graph.update(input_shapes=[[1] * 40]), "axes"),
    ],
)
def test_a_bad_graph_says_what_is_wrong(path, change, message):
    description, arrays = fb.Network(np.negative, 3).to_record()
    change(description["network"]["graph"])
    files.write(path, description, arrays)
    with pytest.raises(ValueError, match=f"cannot load .*{message}"):
        fb.load(path)


@pytest.mark.parametrize("make", [trained, with_every_op])
def test_a_damaged_description_loads_or_raises_value_error(path, make):
    make().save(path)
    with safetensors.safe_open(path, "np") as file:
        text, chance, refused = file.metadata()["fastbp"], random.Random(0), 0
    junk = [None, True, -1, 0, 2, 2**40, 10**400, 0.5, float("nan"), "", "same", [], [[]], [1, 2, 3], {}, {"custom": 1}]
    junk += [{"type": name, "settings": {}} for name in Component.built_in]

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    for _ in range(3000):
        description = json.loads(text)
        del description["has_checksum"]
        node, key = chance.choice(list(places(description)))
        node[key] = chance.choice(junk)
        rewrite(path, fastbp=json.dumps(description))
        try:
            fb.Trainer.load(path)
        except ValueError:
            refused += 1
    assert 2000 < refused < 3000


@pytest.mark.parametrize("load", [fb.load, fb.Trainer.load])
def test_any_zeroed_page_is_refused_as_damage(path, load):
    """Most pages hold the optimizer's arrays, for which `fb.load` has no use."""
    trainer = fb.Trainer(fb.Network([fb.Dense(64)], 72, seed=0), fb.MSE(), fb.Adam())
    trainer.step(X.reshape(21, 72), np.ones((21, 64)))
    trainer.save(path)
    whole = path.read_bytes()
    assert len(whole) > 12 * 4096
    for start in range(0, len(whole), 4096):
        path.write_bytes((whole[:start] + bytes(4096) + whole[start + 4096 :])[: len(whole)])
        with pytest.raises(ValueError, match="damaged"):
            load(path)


def test_no_flipped_bit_changes_what_loads_or_switches_the_checksum_off(path, rng):
    net = fb.Network([fb.Dense(3), fb.LeakyReLU(0.25), fb.Dense(3)], 3, seed=0)
    net.save(path)
    whole = np.fromfile(path, np.uint8)
    description, arrays = net.to_record()
    for position in range(len(whole)):
        damaged = whole.copy()
        damaged[position] ^= 1 << int(rng.integers(8))
        damaged.tofile(path)
        try:
            loaded = fb.load(path)
        except ValueError:
            continue
        assert loaded.to_record()[0] == description
        assert_same_state(loaded.state_dict(), arrays)
        damaged[-4] ^= 1
        damaged.tofile(path)
        with pytest.raises(ValueError, match="damaged"):
            fb.load(path)


def test_a_damaged_key_does_not_pass_for_a_file_without_a_checksum(path):
    fb.Network([fb.Dense(2)], 3).save(path)
    path.write_bytes(path.read_bytes().replace(b"fastbp_checksum", b"fastbp_checksun"))
    with pytest.raises(ValueError, match="damaged: its checksum is missing"):
        fb.load(path)


def test_a_file_with_a_checksum_opens():
    """It holds the network of format-1.safetensors, and pins how the checksum is computed."""
    net = fb.load(ROOT / "tests/saved/checksum.safetensors")
    assert_same_state(net.state_dict(), fb.load(ROOT / "tests/saved/format-1.safetensors").state_dict())


@pytest.mark.parametrize("width", [1500, pytest.param(10_000, marks=pytest.mark.huge)])
@needs_linux
def test_saving_takes_one_more_copy_in_memory(path, width):
    """The wider trainer takes 1.2 GB."""
    script = f"""
        import pathlib, re, fastbp as fb

        def memory(kind):
            return 1024 * int(re.search(kind + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

        trainer = fb.Trainer(fb.Network([fb.Dense({width})], {width}), fb.MSE(), fb.Adam())
        trainer.step([[1.0] * {width}], [[0.0] * {width}])
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before = memory("VmRSS")
        trainer.save({str(path)!r})
        print(memory("VmHWM") - before)
    """
    assert int(run_python(script).stdout) < 1.1 * path.stat().st_size
    assert fb.Trainer.load(path).net.output_shape == (width,)
