"""Arrays on disk, masked arrays in disguise, and loaders."""

import collections
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastbp as fb
from fastbp.data import rows as data
from tests.helpers import assert_same_state


class OnDisk:
    """The least that an array can offer."""

    def __init__(self, array):
        self.shape, self._array = array.shape, array

    def __getitem__(self, rows):
        assert type(rows) is slice
        return self._array[rows].copy()


def new_trainer(features=4):
    return fb.Trainer(fb.Network([fb.Dense(3)], features, seed=0), fb.CrossEntropy(), fb.Adam())


def everything(x, y, weights):
    trainer = new_trainer()
    history = trainer.fit(x, y, 2, 8, validation=0.2, progress=False, sample_weight=weights, metrics="accuracy")
    results = history, trainer.step(x, y), trainer.evaluate(x, y, weights), trainer.net.forward(x)
    return *results, trainer.net.predict(x), fb.ops.bias_grad(x)


@pytest.mark.parametrize("stored_as", ["u1", "f2", "f4", "f8"])
@pytest.mark.parametrize("library", [None, "h5py"])
def test_arrays_on_disk_give_the_bits_of_arrays_in_memory(rng, tmp_path, library, stored_as):
    arrays = (9 * rng.random((70, 4))).astype(stored_as), rng.integers(3, size=70), rng.random(70)
    if library is None:
        np.testing.assert_equal(everything(*map(OnDisk, arrays)), everything(*arrays))
        return
    with pytest.importorskip(library).File(tmp_path / "data", "w") as file:
        stored = [file.create_dataset(str(index), data=array) for index, array in enumerate(arrays)]
        np.testing.assert_equal(everything(*stored), everything(*arrays))


@given(st.lists(st.integers(0, 199), min_size=1), st.integers(0, 40), st.integers(1, 300))
def test_any_rows_can_be_taken_from_disk(rows, gap, block):
    array = np.arange(600).reshape(200, 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data, "GAP_ELEMENTS", gap)
        patch.setattr(data, "BLOCK_ELEMENTS", block)
        np.testing.assert_array_equal(data.as_rows(OnDisk(array), "x").take(np.array(rows)), array[rows])


def test_an_array_on_disk_is_never_in_memory_whole():
    x, y = OnDisk(np.broadcast_to(np.float32(1), (40_000, 1000))), np.zeros(40_000, int)
    trainer = new_trainer(1000)
    trainer.fit(x[0:1000], y[:1000], batch_size=500, progress=False)
    tracemalloc.start()
    trainer.fit(x, y, batch_size=500, validation=0.1, progress=False)
    trainer.net.predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40_000 * 1000 * 4 / 3


def test_slices_that_do_not_match_the_shape_are_refused():
    x = OnDisk(np.ones((5, 4)))
    x.shape = 9, 4
    with pytest.raises(ValueError, match=r"expected x\[0:9\] to have shape \(9, 4\), got \(5, 4\)"):
        new_trainer().net.predict(x)


class Convertible:
    def __init__(self, array):
        self._array = array

    def __array__(self, dtype=None, copy=None):
        return self._array


DISGUISES = [
    list,
    tuple,
    collections.deque,
    OnDisk,
    Convertible,
    lambda x: [list(row) for row in x],
    lambda x: np.array([list(row) for row in x], object),
]


@pytest.mark.parametrize("disguise", DISGUISES)
def test_masked_entries_are_refused_in_any_container(disguise):
    plain, trainer = np.arange(8.0).reshape(2, 4), new_trainer()
    x = disguise(np.ma.masked_equal(plain, 6))
    for call in (
        trainer.net.predict,
        trainer.net.forward,
        fb.ops.bias_grad,
        lambda x: trainer.fit(x, [0, 1], progress=False),
    ):
        with pytest.raises(ValueError, match="has masked entries"):
            call(x)
    nothing_masked = disguise(np.ma.masked_equal(plain, -1))
    np.testing.assert_array_equal(trainer.net.predict(nothing_masked), new_trainer().net.predict(plain))


class Loader:
    """Like most, it answers any index."""

    def __init__(self, batches):
        self._batches, self.served = batches, 0

    def __len__(self):
        return len(self._batches)

    def __getitem__(self, index):
        self.served += 1
        assert self.served < 100
        return self._batches[index % len(self)]


class SequenceLoader(Loader, collections.abc.Sequence):
    pass


@pytest.mark.parametrize("kind", [Loader, SequenceLoader, lambda batches: lambda: Loader(batches)])
def test_batches_by_index_take_len_steps(rng, kind):
    batches = [(rng.random((5, 4)), rng.integers(3, size=5)) for _ in range(3)]
    trainer, twin = new_trainer(), new_trainer()
    history = trainer.fit(kind(batches), epochs=2, validation=kind(batches), progress=False)
    assert history == twin.fit(batches, epochs=2, validation=batches, progress=False)
    assert_same_state(trainer.net.state_dict(), twin.net.state_dict())
