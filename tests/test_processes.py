"""Child processes, and the cache that they share."""

import multiprocessing
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import ROOT, needs_linux, needs_posix, run_python

ONE_KERNEL = "import fastbp as fb; print(fb.ops.hadamard([2.0, 3.0], [-1.0, 1.0], 'relu'))"


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_worker_pools_before_and_after_the_parent_has_trained(threading_layer, method):
    script = f"""
        import multiprocessing
        from tests.jobs import run_all

        def in_children():
            with multiprocessing.get_context({method!r}).Pool(2) as pool:
                return pool.map_async(run_all, range(2), chunksize=1).get(200)

        before, own, after = in_children(), run_all(), in_children()
        print(before == after == [own, own] == [run_all(), run_all()])
    """
    assert run_python(script, **threading_layer).stdout.split() == ["True"]


@needs_linux
def test_a_forked_child_still_uses_threads(threading_layer):
    script = """
        import os
        from tests.jobs import train
        expected = train()
        if not os.fork():
            print(train() == expected, len(os.listdir("/proc/self/task")), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(script, **threading_layer).stdout.split() == ["True", "2"]


@needs_posix
def test_a_fork_amid_another_threads_compiling_and_training_gets_a_whole_network(threading_layer, tmp_path):
    script = """
        import os, threading, time
        import numpy as np, fastbp as fb
        net = fb.Network([fb.Dense(1000, bias=False)], 1000, threads=2)
        net.load_state_dict({"0.weight": np.zeros((1000, 1000))})
        trainer, x, done = fb.Trainer(net, fb.MAE(), fb.SGD(1)), np.ones((2, 1000)), threading.Event()

        def keep_training():
            while not done.is_set():
                trainer.step(x, x * 1e9)

        worker = threading.Thread(target=keep_training)
        worker.start()
        for turn in range(12):
            time.sleep(0.2 if turn == 0 else 0.01)
            if not os.fork():
                is_whole = len(np.unique(net.state_dict()["0.weight"])) == 1
                trainer.step(x, x)
                os._exit(0 if is_whole else 1)
            print(os.wait()[1])
        done.set()
    """
    assert run_python(script, NUMBA_CACHE_DIR=str(tmp_path), **threading_layer).stdout.split() == ["0"] * 12


def test_eight_cold_processes_share_one_cache(threading_layer, tmp_path):
    script = f"{ONE_KERNEL}; print(fb.ops.hadamard([2.0] * 10**6, [0.0] * 10**6, 'tanh').sum())"
    with ThreadPoolExecutor(8) as pool:
        results = list(
            pool.map(lambda _: run_python(script, NUMBA_CACHE_DIR=str(tmp_path), **threading_layer), range(8))
        )
    warm = run_python(script, NUMBA_CACHE_DIR=str(tmp_path), **threading_layer)
    assert {result.stdout for result in [*results, warm]} == {"[0. 3.]\n2000000.0\n"}
    assert warm.stderr == ""


@pytest.mark.parametrize("damage", [lambda code: code[:100], lambda code: code[:-9] + b"\xcc" * 9, lambda code: b""])
def test_a_damaged_cache_is_compiled_again(tmp_path, damage):
    run_python(ONE_KERNEL, NUMBA_CACHE_DIR=str(tmp_path))
    for path in tmp_path.glob("*/*"):
        path.write_bytes(damage(path.read_bytes()))
    result = run_python(ONE_KERNEL, NUMBA_CACHE_DIR=str(tmp_path))
    assert (result.stdout, result.stderr.count("compiling")) == ("[0. 3.]\n", 1)


def test_a_cache_that_cannot_be_written():
    assert run_python(ONE_KERNEL, NUMBA_CACHE_DIR=str(ROOT / "README.md" / "cache")).stdout == "[0. 3.]\n"


def test_an_edit_to_a_callee_is_not_served_from_the_cache(tmp_path):
    shutil.copytree(ROOT / "fastbp", tmp_path / "fastbp", copy_function=shutil.copyfile)  # Wine has no `copy2`
    script, cache = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {ONE_KERNEL}", str(tmp_path / "cache")
    assert run_python(script, NUMBA_CACHE_DIR=cache).stdout == "[0. 3.]\n"
    source = tmp_path / "fastbp/kernels/activations.py"
    source.write_bytes(source.read_bytes().replace(b"where(factor, delta, 0)", b"where(factor, 10 * delta, 0)"))
    assert run_python(script, NUMBA_CACHE_DIR=cache).stdout == "[ 0. 30.]\n"
