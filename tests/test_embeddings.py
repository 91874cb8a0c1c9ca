import numpy as np
import pytest

import fastbp as fb
from tests.helpers import assert_close, assert_same_state, planned, program_of


def bag(rows=5000):
    return fb.Network([fb.Embedding(rows, 7), fb.GlobalAvgPool(), fb.Dense(1)], 3, seed=0)


def mixed_table(x):
    return fb.Dense(1)(np.concatenate([fb.Embedding(4, 2)(x[:, 0]), fb.Embedding(9, 2)(x[:, 2]), x[:, 1:2]], -1))


@pytest.mark.parametrize("kind", [np.int64, np.uint8, np.int16, np.float32, list])
def test_ids_of_any_type_give_their_rows(rng, kind):
    net, ids = fb.Network([fb.Sequential([fb.Embedding(50, 19)])], (None, 2)), rng.integers(50, size=(5, 3, 2))
    given = ids.tolist() if kind is list else ids.astype(kind)
    np.testing.assert_array_equal(net.predict(given), net.state_dict()["0.0.weight"][ids])
    assert net.backward(net.forward(given)) is None
    assert_close(
        net.gradients()["0.0.weight"], np.bincount(ids.ravel(), minlength=50)[:, None] * net.state_dict()["0.0.weight"]
    )


@pytest.mark.parametrize(("column", "bad"), [(0, 4), (0, -1), (2, 9), (2, 1.5), (2, np.nan)])
def test_a_bad_id_names_its_row_and_changes_nothing(column, bad):
    trainer = fb.Trainer(net := fb.Network(mixed_table, 3, seed=0), fb.MSE(), fb.Adam())
    x, y = np.tile([3, -7.5, 8], (300, 1)), np.zeros(300)
    trainer.step(x, y)
    net.predict(x)
    before, x[257, column] = net.state_dict(), bad
    for call in (lambda: trainer.step(x, y), lambda: trainer.fit(x, y, progress=False), lambda: net.predict(x)):
        with pytest.raises(ValueError, match=rf"row 257: expected an id from 0 to {(3, 0, 8)[column]} at \[{column}\]"):
            call()
    assert_same_state(net.state_dict(), before)


def test_an_id_that_is_worked_out_is_checked_too():
    trainer = fb.Trainer(net := fb.Network(lambda x: fb.Embedding(4, 1)(x[:, 0] + 1), 1), fb.MSE(), fb.SGD())
    before = net.state_dict()
    with pytest.raises(ValueError, match=r"Embedding.* not a whole number from 0 to 3"):
        trainer.step([[0], [3]], [0, 0])
    assert_same_state(net.state_dict(), before)


def test_plain_descent_touches_only_the_rows_that_were_looked_up():
    trainer = fb.Trainer(net := bag(), fb.MSE(), fb.SGD(0.1))
    ids, y = np.array([[0, 64, 4999]] * 6), np.ones(6)
    assert "descend_rows" in {body for *_, body in planned(program_of(trainer, ids, y))}
    net.engine.arrays.slots["0.weight"].view(net.engine.arrays.gradients)[100] = np.nan  # a whole pass would meet it
    before = net.state_dict()["0.weight"]
    trainer.step(ids, y)
    assert np.flatnonzero((net.state_dict()["0.weight"] != before).any(1)).tolist() == [0, 64, 4999]


def test_it_survives_a_file_and_a_place_in_another_network(rng, tmp_path):
    net, ids = bag(20), rng.integers(20, size=(4, 3))
    net.save(tmp_path / "bag.safetensors")
    np.testing.assert_array_equal(fb.load(tmp_path / "bag.safetensors").predict(ids), net.predict(ids))
    np.testing.assert_array_equal(fb.Network([net], 3).predict(ids), net.predict(ids))
