"""Interruptions, hostile files, wild arguments and long runs."""

import json
import signal
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import fastbp as fb
from fastbp import ops
from fastbp.network import shortcuts
from fastbp.network.pace import Pace
from tests.helpers import assert_same_state, at_page_end, guarded, needs_linux, run_python


def test_ctrl_c_leaves_a_whole_number_of_steps_that_can_be_saved_and_continued(threading_layer, tmp_path):
    script = f"""
        import signal, threading
        import fastbp as fb
        from tests.jobs import X, Y, digest, new_trainer
        signal.signal(signal.SIGINT, signal.default_int_handler)
        new_trainer().fit(X, Y, batch_size=32, progress=False)
        for delay in (0.03, 0.05, 0.08):
            stopped, twin = new_trainer(), new_trainer()
            try:
                threading.Timer(delay, signal.raise_signal, [signal.SIGINT]).start()
                stopped.fit(X[:32].repeat(50, 0), Y[:32].repeat(50), epochs=10**9, batch_size=32, shuffle=False)
            except KeyboardInterrupt:
                stopped.save({str(tmp_path / "saved")!r})
            for step in range(stopped.optimizer.state(stopped.net).steps):
                rows = slice(step % 50 * 32, step % 50 * 32 + 32)
                twin.step(X[:32].repeat(50, 0)[rows], Y[:32].repeat(50)[rows])
            trainers = stopped, twin, fb.Trainer.load({str(tmp_path / "saved")!r})
            print(len({{(trainer.step(X, Y), digest(trainer.net)) for trainer in trainers}}))
    """
    assert run_python(script, **threading_layer).stdout.split() == ["1"] * 3


def test_a_new_kind_of_step_is_timed_before_many_run_at_once():
    """Ctrl-C gets its turn between runs."""
    engine = fb.Network([fb.Dense(1)], 1).engine
    pace = Pace(engine)
    assert [steps for _, _, steps in pace.runs(engine.model, 1000, 100, 1)] == [1, 9]
    assert next(pace.runs(engine.model, 1000, 2, 1)) == (0, 2, 1)


@pytest.mark.parametrize(("on_full_disk", "status"), [("SIG_IGN", 1), ("SIG_DFL", -getattr(signal, "SIGXFSZ", 0))])
@needs_linux
def test_a_full_disk_or_a_kill_during_save_leaves_the_old_file(tmp_path, on_full_disk, status):
    old, path = fb.Network([fb.Dense(2)], 2), tmp_path / "model"
    old.save(path)
    script = (
        "import resource, signal, sys, fastbp as fb;"
        f"signal.signal(signal.SIGXFSZ, signal.{on_full_disk});"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000));"
        "fb.Network([fb.Dense(500)], 500).save(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, path], capture_output=True).returncode == status
    assert_same_state(fb.load(path).state_dict(), old.state_dict())


@needs_linux
def test_files_beyond_the_limits_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    def layer(kind, **settings):
        return json.dumps({"type": kind, "settings": settings})

    def nested(depth):
        return '{"type": "Residual", "settings": {"body": [' * depth + "]}}" * depth

    descriptions = {
        "nested 32 deep": nested(40),
        "nested too deeply": nested(100_000),
        "10,000 layers": ",".join([layer("ReLU")] * 20_000),
        "characters": ",".join([layer("ReLU")] * 300_000),
        "from 1 to 16777216": layer("Dense", units=10**12),
        "over the limit": layer("Upsample", scale_factor=2**24),
        "0.weight is missing": ",".join([layer("Dense", units=50_000)] * 1000),
    }
    for message, layers in descriptions.items():
        rest = '"input_shape": [4, 4, 2], "dtype": "float32", "frozen": [], "random_state": [0, 0]'
        metadata = {"fastbp_format": "1", "fastbp": f'{{"network": {{"layers": [{layers}], {rest}}}}}'}
        safetensors.numpy.save_file({}, tmp_path / message, metadata)
    script = f"""
        import pathlib, resource, fastbp as fb
        in_use = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**28,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
        for path in pathlib.Path({str(tmp_path)!r}).iterdir():
            try:
                fb.load(path)
            except ValueError as error:
                print(path.name in str(error).replace(str(path), ""))
    """
    assert run_python(script).stdout.split() == ["True"] * len(descriptions)


def wild_array(draw, shape):
    """Most often of the right shape, so that the search gets past the first check."""
    shape = draw(st.one_of(*[st.just(shape)] * 8, st.lists(st.integers(0, 4), max_size=5).map(tuple)))
    dtype = draw(st.sampled_from(["f4"] * 6 + ["f8", ">f4", "f2", "u1", "i8", "?"]))
    array = at_page_end(np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype))
    return draw(st.sampled_from([array] * 4 + [np.flip(array), np.asfortranarray(array), array.tolist()]))


sizes = st.one_of(
    *[st.integers(1, 3)] * 6, st.integers(-2, 9), st.lists(st.integers(0, 3)), st.just(2**40), st.just(1.5)
)
paddings = st.one_of(sizes, st.sampled_from([0, "same", "full", ((0, 4), (3, 0)), {}]))


@settings(max_examples=600)
@given(st.data())
def test_no_argument_takes_an_op_out_of_bounds(data):
    """Inputs end at an unreadable page. A result must be the same wherever it is written, even over an input."""
    draw, first = data.draw, data.draw(st.booleans())
    n, h, w, c, f, k = (draw(st.integers(low, high)) for low, high in [(0, 3), (1, 7), (1, 7), (1, 9), (1, 9), (1, 3)])
    x_shape, w_shape = ((n, c, h, w), (f, c, k, k)) if first else ((n, h, w, c), (k, k, c, f))
    x, filters, matrix = (wild_array(draw, shape) for shape in (x_shape, w_shape, (x_shape[-1], f)))
    sliding = {"stride": draw(sizes), "padding": draw(paddings), "dilation": draw(sizes), "channels_first": first}
    forward, backward = draw(
        st.sampled_from(
            [
                (partial(ops.im2row, x, k, **sliding), lambda d: ops.col2im(d, x_shape, k, **sliding)),
                (partial(ops.conv2d, x, filters, **sliding), lambda d: ops.conv2d_backward(d, x, filters, **sliding)),
                (partial(ops.max_pool2d, x, k, **sliding), lambda d: ops.max_pool2d_backward(d, x, k, **sliding)),
                (partial(ops.dense, x, matrix), lambda d: ops.dense_backward(d, x, matrix)),
                (partial(ops.hadamard, x, x, "relu"), lambda d: ops.hadamard(d, x, "relu")),
                (partial(ops.bias_grad, x, first), ops.bias_grad),
            ]
        )
    )
    try:
        expected = forward()
        with guarded(expected.shape, expected.dtype) as out:
            np.testing.assert_array_equal(forward(out=out), expected)
        backward(wild_array(draw, expected.shape))
        if isinstance(x, np.ndarray) and x.dtype == expected.dtype and x.size >= expected.size:
            overlapping = x.reshape(-1)[x.size - expected.size :].reshape(expected.shape)
            np.testing.assert_array_equal(forward(out=overlapping), expected)
    except ValueError as error:
        assert "expected" in str(error) or " must " in str(error)  # noqa: PT017


@settings(max_examples=300)
@given(st.data())
def test_no_argument_takes_a_network_out_of_bounds_or_changes_it(data):
    draw, rows = data.draw, data.draw(st.integers(0, 5))
    net = fb.Network([fb.Conv1d(3, 2), fb.Flatten(), fb.Dense(4)], (3, 2), seed=0)
    loss, y_shape = draw(st.sampled_from([(fb.CrossEntropy(weight=[1, 2, 3, 4]), (rows,)), (fb.Huber(), (rows, 4))]))
    x, y, weights = (wild_array(draw, shape) for shape in ((rows, 3, 2), y_shape, (rows,)))
    trainer, before = fb.Trainer(net, loss, fb.SGD()), net.state_dict()
    calls = [
        lambda: trainer.step(x, y, weights),
        lambda: trainer.fit(x, y, batch_size=draw(sizes), progress=False)["loss"],
        lambda: trainer.evaluate(x, y)["loss"],
        lambda: loss(net.predict(x), y, weights)[1],
        lambda: (net.forward(x), net.backward(y))[1],
    ]
    try:
        assert np.isfinite(draw(st.sampled_from(calls))()).all()
    except ValueError:
        assert_same_state(net.state_dict(), before)


def test_nothing_piles_up_over_many_steps_and_batch_sizes():
    script = """
        import gc, itertools, sys
        import numpy as np, fastbp as fb
        trainer = fb.Trainer(fb.Network([fb.Dense(4), fb.ReLU(), fb.Dense(1)], 3, threads=1), fb.MSE(), fb.Adam())
        x, y = np.ones((4096, 3), np.float32), np.ones(4096, np.float32)

        def blocks_after(sizes, steps):
            for size in itertools.chain(sizes, range(400, 450)):
                trainer.step(x[:size], y[:size])
                trainer.net.predict(x[:size])
            for _ in range(steps):
                trainer.step(x[:8], y[:8])
            gc.collect()
            return sys.getallocatedblocks()

        first = blocks_after(range(1, 1100), 1000)  # every plan is made by now
        print(blocks_after(range(1100, 4096), 100_000) - first)
    """
    assert int(run_python(script).stdout) < 100 + 8 * shortcuts.MOST_SHAPES


@pytest.mark.parametrize("stored_as", [np.uint8, np.float16])
def test_a_memory_mapped_array_costs_only_the_shuffled_order(tmp_path, stored_as):
    trainer, rows = fb.Trainer(fb.Network([fb.Dense(2)], 1000), fb.CrossEntropy(), fb.SGD()), 100_000
    x, y = np.memmap(tmp_path / "x", stored_as, "w+", shape=(rows, 1000)), np.zeros(rows, np.uint8)
    trainer.fit(x[:1000], y[:1000], batch_size=500, progress=False)
    tracemalloc.start()
    trainer.fit(x, y, batch_size=500, progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * rows + 24 * 2**20 < x.nbytes / 3
