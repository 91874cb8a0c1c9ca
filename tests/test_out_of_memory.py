"""A call that runs out of memory leaves everything as usable as it was."""

import numpy as np
import pytest

import fastbp as fb
from fastbp.runtime import layout
from fastbp.runtime.workspace import Workspace
from tests.helpers import needs_linux, run_python

SCRIPT = """
    import pathlib, resource
    import numpy as np, fastbp as fb

    rng = np.random.default_rng(0)
    small, huge = rng.random((16, 1), np.float32), np.ones((2**19, 1), np.float32)

    def new_trainer():
        layers = [fb.Dense(4096), fb.BatchNorm(), fb.ReLU(), fb.Dense(1)]
        return fb.Trainer(fb.Network(layers, 1, seed=0, threads=1), fb.MSE(), fb.Adam())

    calls = {
        "step": lambda trainer, x: trainer.step(x, x),
        "fit": lambda trainer, x: trainer.fit(x, x, batch_size=len(x), progress=False)["loss"],
        "backward": lambda trainer, x: trainer.net.backward(trainer.net.forward(x)),
        "predict": lambda trainer, x: trainer.net.predict(x),
        "evaluate": lambda trainer, x: trainer.evaluate(x, x)["loss"],
    }

    def results(trainer):
        return [np.array(call(trainer, small)).tobytes() for call in calls.values() for _ in range(2)]

    trainer, twin = new_trainer(), new_trainer()
    assert results(trainer) == results(twin)
    in_use = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**31,) * 2)
    for name in ("step", "fit", "backward"):
        try:
            calls[name](trainer, huge)
        except MemoryError:
            print(results(trainer) == results(twin))
"""


@needs_linux
def test_training_goes_on_after_a_batch_that_is_too_large():
    assert run_python(SCRIPT).stdout.split() == ["True"] * 3


CALLS = {
    "step": lambda trainer, x: trainer.step(x, x),
    "predict": lambda trainer, x: trainer.net.predict(x),
    "evaluate": lambda trainer, x: trainer.evaluate(x, x)["loss"],
    "backward": lambda trainer, x: trainer.net.backward(trainer.net.forward(x)),
    "loss": lambda trainer, x: fb.MSE()(x, 2 * x)[1],
    "ops": lambda trainer, x: fb.ops.conv2d(x, np.ones((3, 3, 2, 2)), padding=1),
}


@pytest.mark.parametrize("failing", CALLS)
def test_every_call_works_after_any_has_failed_to_get_a_workspace(rng, monkeypatch, failing):
    def results(trainer):
        return [call(trainer, x) for call in CALLS.values() for _ in range(2)]

    def no_memory(size, dtype):
        raise MemoryError

    x, layers = rng.random((2, 6, 6, 2)), [fb.Conv2d(4, 3, padding=1), fb.BatchNorm(), fb.Conv2d(2, 1)]
    trainer, twin = (fb.Trainer(fb.Network(layers, (6, 6, 2), seed=0), fb.MSE(), fb.Adam()) for _ in range(2))
    monkeypatch.setattr("fastbp.runtime.workspace.this_thread.workspace", Workspace())
    np.testing.assert_equal(results(trainer), results(twin))
    with monkeypatch.context() as patch:
        patch.setattr(layout, "aligned_zeros", no_memory)
        with pytest.raises(MemoryError):
            CALLS[failing](trainer, rng.random((300, 6, 6, 2)))
    np.testing.assert_equal(results(trainer), results(twin))
