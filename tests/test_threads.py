"""Python threads, under both of Numba's threading layers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import fastbp as fb
from fastbp.runtime import threads
from tests.helpers import needs_linux, parts_of, run_python


def in_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def test_many_threads_get_the_bits_that_one_gets(threading_layer):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from tests.jobs import JOBS
        alone = [job() for job in JOBS]
        with ThreadPoolExecutor(8) as pool:
            print(list(pool.map(lambda job: job(), JOBS * 8)) == alone * 8)
    """
    assert run_python(script, **threading_layer).stdout.split() == ["True"]


def test_threads_that_train_one_network_take_turns(threading_layer):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from tests.jobs import X, Y, digest, new_trainer
        shared, alone = new_trainer(), new_trainer()
        with ThreadPoolExecutor(4) as pool:
            losses = list(pool.map(lambda _: shared.step(X, Y), range(40)))
        assert sorted(losses) == sorted(alone.step(X, Y) for _ in range(40))
        print(digest(shared.net) == digest(alone.net))
    """
    assert run_python(script, **threading_layer).stdout.split() == ["True"]


def test_hand_written_loops_on_one_network_get_an_error_and_not_each_others_gradients():
    net, x = fb.Network([fb.Dense(2)], 3), np.ones((4, 3))
    delta = net.forward(x)
    in_another_thread(net.forward, 2 * x)
    with pytest.raises(RuntimeError, match="another thread has replaced this thread's forward pass"):
        net.backward(delta)
    net.backward(net.forward(x))
    in_another_thread(fb.Trainer(net, fb.MSE(), fb.SGD()).step, x, delta)
    with pytest.raises(RuntimeError, match="another thread has replaced this thread's gradients"):
        fb.SGD().step(net)


def test_one_thread_may_hand_a_pass_on_to_another():
    net, x = fb.Network([fb.Dense(2)], 3), np.ones((4, 3))
    for _ in range(2):
        in_another_thread(net.backward, np.ones_like(net.forward(x)))
        fb.SGD().step(net)
        net.backward(np.ones_like(in_another_thread(net.forward, x)))
        in_another_thread(fb.SGD().step, net)
    np.testing.assert_array_equal(net.gradients()["0.bias"], [4, 4])


@pytest.mark.parametrize("thread_count", [1, 2])
def test_python_runs_while_a_kernel_does(thread_count):
    """Only code that runs during the kernel can see its output half written."""
    fb.set_num_threads(thread_count)
    grad, out, seen = np.ones(2**24, np.float32), np.zeros(2**24, np.float32), threading.Event()

    def compute():
        for turn in range(1, 500):
            grad[:] = turn
            if not seen.is_set():
                fb.ops.hadamard(grad, grad, "relu", out=out)

    worker = threading.Thread(target=compute)
    worker.start()
    while worker.is_alive() and not seen.is_set():
        first, last = out[[0, -1]]
        if first != last:
            seen.set()
    worker.join()
    assert seen.is_set()


@pytest.mark.parametrize(
    ("environment", "preamble"),
    [
        ({"NUMBA_NUM_THREADS": "1"}, ""),
        ({"OMP_NUM_THREADS": "1,4"}, ""),
        pytest.param({}, "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", marks=needs_linux),
    ],
)
def test_the_default_respects_the_environment(environment, preamble):
    script = f"import os, fastbp\n{preamble}\nprint(fastbp.get_num_threads())"
    assert run_python(script, **environment).stdout.split() == ["1"]


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "max 100000\n"}, 32),
        ("0::/jobs/7", {"jobs/7/cpu.max": "500000 100000\n"}, 5),
        ("0::/jobs/7", {"jobs/7/cpu.max": "max 100000\n", "jobs/cpu.max": "400000 100000\n"}, 4),
        ("0::/jobs/7", {"jobs/8/cpu.max": "100000 100000\n"}, 32),
        ("2:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ("2:cpu:/a\n0::/", {"cpu/a/cpu.cfs_quota_us": "200000\n", "cpu/a/cpu.cfs_period_us": "100000\n"}, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 32),
    ],
)
def test_the_default_is_the_physical_cores_within_the_quota(tmp_path, monkeypatch, groups, files, expected):
    for name, text in {**files, "own": groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(threads, "CGROUPS", tmp_path)
    monkeypatch.setattr(threads, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(threads, "available_cpus", lambda: range(64))
    monkeypatch.setattr(threads, "_usable_cpus", threads._usable_cpus.__wrapped__)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64 if logical else 32)
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 64)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert threads._default.__wrapped__() == expected


def test_threadpoolctl_limits_the_threads_and_then_leaves_no_trace(monkeypatch):
    monkeypatch.setattr(threads, "_chosen", None)
    monkeypatch.setattr(threads, "_default", lambda: 6)
    net = fb.Network([fb.Dense(9)], 9)
    with threadpoolctl.threadpool_limits(2):
        assert parts_of(net, 64) == 2
    with threadpoolctl.threadpool_limits(1, user_api="blas"):
        assert parts_of(net, 64) == 6
    assert threads.following(1) == 1


def test_a_networks_own_threads_win_until_they_are_given_up(monkeypatch):
    monkeypatch.setattr(threads, "_default", lambda: 6)
    net = fb.Network([fb.Dense(9)], 9, threads=5)
    with threadpoolctl.threadpool_limits(2):
        assert (net.threads, parts_of(net, 64)) == (5, 5)
    with pytest.raises(ValueError, match="threads"):
        net.threads = 0
    net.threads = None
    assert parts_of(net, 64) == 3
    fb.set_num_threads(None)
    assert parts_of(net, 64) == 6


@needs_linux
def test_the_process_is_left_as_it_was(threading_layer):
    script = """
        import multiprocessing, os, sys, threading
        import numba, numpy as np
        before = len(os.listdir("/proc/self/task"))
        import fastbp
        assert len(os.listdir("/proc/self/task")) == before
        assert not {"torch", "jax", "sklearn", "mpi4py"} & set(sys.modules)
        from tests.jobs import X, Y, new_trainer
        new_trainer().fit(X, Y, progress=True)
        multiprocessing.set_start_method("spawn")
        print(np.float32(1e-38) / np.float32(100) > 0, threading.active_count(), numba.get_num_threads())
    """
    assert run_python(script, NUMBA_NUM_THREADS="5", **threading_layer).stdout.split() == ["True", "1", "5"]


@needs_linux
def test_only_threads_with_work_are_started():
    script = """
        import os
        from tests.jobs import train
        before = len(os.listdir("/proc/self/task"))
        train()
        print(len(os.listdir("/proc/self/task")) - before)
    """
    assert run_python(script, NUMBA_NUM_THREADS="32", OPENBLAS_NUM_THREADS="1").stdout.split() == ["1"]
