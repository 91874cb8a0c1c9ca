"""fastbp beside other thread pools. Which one it picks follows from timing, so the watch gets a clock of its own."""

import sys
from types import SimpleNamespace

import pytest
from threadpoolctl import threadpool_info

from fastbp.runtime import hosts, libraries, watch
from tests.helpers import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which threads are busy")


class Machine:
    """Pools of one thread each, which hold their core for a while after a job."""

    def __init__(self, monkeypatch, folder):
        self.now, self.seconds, self.busy_until = 0.0, {}, {}
        self.blas, self.openmp = self.add_pool(folder, -1, 0.2), self.add_pool(folder, -2, 0.04)
        self.stranger = self.add_pool(folder, -3, 0.1)
        monkeypatch.setattr(watch, "THREADS", folder)
        monkeypatch.setattr(watch, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(watch, "_cpu_seconds", self.seconds.get)
        monkeypatch.setattr(hosts, "present", lambda: [self.openmp, self.blas])
        self.watch = watch.Watch()

    def add_pool(self, folder, thread, spin_seconds):
        (folder / str(thread)).touch()
        self.seconds[thread] = self.busy_until[thread] = 0.0
        host = SimpleNamespace(thread=thread, spin_seconds=spin_seconds, has_flags=False)
        host.name, host.is_shared, host.threads = thread, thread == -1, lambda: 2
        host.thread_ids = lambda: self._wake(host) or {thread}
        host.was_used = lambda: vars(host).pop("has_flags", False)
        return host

    def _wake(self, host):
        self.busy_until[host.thread] = self.now + 0.6 * host.spin_seconds

    def run(self, seconds, beside=None, leaves_flags=True, step=1):
        """The hosts of fastbp's launches, which each take `step` milliseconds."""
        chosen = []
        for millisecond in range(round(1000 * seconds)):
            if beside:
                self._wake(beside)
                beside.has_flags = leaves_flags
            if millisecond % step == 0:
                chosen.append(self.watch.host())
            if chosen[-1]:
                self._wake(chosen[-1])
            self.now += 0.001
            for thread, until in self.busy_until.items():
                self.seconds[thread] += 0.001 * (self.now <= until)
        return chosen


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)


def test_it_follows_the_busy_pool_and_then_goes_home(machine):
    assert not any(machine.run(0.5))
    for pool in (machine.blas, machine.openmp, machine.blas):
        assert all(host is pool for host in machine.run(3, beside=pool)[30:])
    assert not any(machine.run(3)[1500:])


def test_it_leaves_a_host_for_threads_that_take_no_guests(machine):
    machine.run(1, beside=machine.blas)
    assert not any(machine.run(2, beside=machine.stranger)[30:])


def test_it_does_not_queue_behind_another_python_threads_products(machine, monkeypatch, tmp_path):
    other = machine.add_pool(tmp_path, -4, 0.01)
    monkeypatch.setattr(watch.threading, "enumerate", lambda: [SimpleNamespace(native_id=other.thread)])
    machine.busy_until[other.thread] = 1
    assert not any(machine.run(1, beside=machine.blas))
    assert all(machine.run(1, beside=machine.blas)[30:])


def test_it_goes_home_between_long_steps_too(machine):
    machine.run(0.1, beside=machine.blas)
    assert not any(machine.run(10, step=500)[4:])


def test_it_leaves_ever_less_often_where_that_is_in_vain(machine):
    chosen = machine.run(40, beside=machine.blas, leaves_flags=False)
    assert sum(host is None for host in chosen[20_000:]) < 300


ON_EACH_HOST = """
    import os, numba, numpy as np
    from fastbp.runtime import hosts, pool
    from tests.jobs import run_all

    @numba.njit(parallel=True)
    def own_sum(n):
        total = 0
        for i in numba.prange(n):
            total += i
        return total

    a = np.random.default_rng(0).random((300, 300))
    expected = run_all(), (a @ a).tobytes(), own_sum(1000)
    for host in hosts.present():
        pool._watch.host = lambda: host
        assert (run_all(), (a @ a).tobytes(), own_sum(1000)) == expected
        if len(host.thread_ids() - {0}) == 2:
            print(type(host).__name__, flush=True)
        if not os.fork():
            os._exit((run_all(), (a @ a).tobytes()) != expected[:2])
        assert os.wait()[1] == 0
"""
TWO_THREADS = {"NUMBA_NUM_THREADS": "2", "OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}


def test_every_host_gives_the_same_bits_and_still_serves_its_owner(threading_layer):
    found = set(run_python(ON_EACH_HOST, **TWO_THREADS, **threading_layer).stdout.split())
    assert found >= ({"_OpenBlas", "_OpenMp", "_Numba"} if "omp" in threading_layer.values() else {"_OpenBlas"})


def test_a_host_tells_whether_others_have_used_it():
    script = """
        import sys
        sys.modules["scipy"] = None  # or Numba would load its BLAS too
        import numpy as np
        from fastbp.runtime import hosts
        a = np.random.default_rng(0).random((300, 300))
        (host,) = hosts.present()

        def visit():
            host.thread_ids()
            return host.was_used()

        visit()
        print(visit(), (a @ a).any() and visit(), visit())
    """
    assert run_python(script, **TWO_THREADS).stdout.split() == ["False", "True", "False"]


def test_a_users_parallel_code_runs_in_another_thread_meanwhile(threading_layer):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        import numba, numpy as np
        from tests.jobs import train
        square_sum = numba.njit(parallel=True)(lambda a: (a * a).sum())
        expected, ones = train(), np.ones(10**5)
        assert square_sum(ones) == 10**5
        with ThreadPoolExecutor(1) as pool:
            training = pool.submit(lambda: {train() for _ in range(30)})
            while not training.done():
                assert square_sum(ones) == 10**5
        print(training.result() == {expected})
    """
    assert run_python(script, **threading_layer).stdout.split() == ["True"]


def test_numbas_pool_is_never_started_so_a_fork_is_silent(threading_layer):
    script = """
        import os, warnings
        from numba.np.ufunc import parallel
        from tests.jobs import run_all
        run_all()
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # Python says so of any thread
        if not os.fork():
            os._exit(0)
        print(os.wait()[1], parallel._is_initialized)
    """
    result = run_python(script, **threading_layer)
    assert (result.stdout.split(), "fork" in result.stderr) == (["0", "False"], False)


def test_without_the_compiler_it_says_why_not():
    script = """
        import fastbp as fb
        try:
            fb.Network([fb.Dense(2), fb.ReLU()], 3).predict([[1, 2, 3]])
        except RuntimeError as error:
            print(error)
    """
    assert "unset NUMBA_DISABLE_JIT" in run_python(script, NUMBA_DISABLE_JIT="1").stdout


def test_a_hidden_function_is_found_only_while_the_file_matches_what_is_loaded(monkeypatch):
    path = next(info["filepath"] for info in threadpool_info() if "numpy" in info["filepath"])
    find, functions = libraries.function_address.__wrapped__, libraries._functions_in_file(path)
    exported = next(name for name in functions if "openblas_get_num_threads" in name and "cblas" not in name)
    offset, _ = functions[exported]
    monkeypatch.setattr(libraries, "_functions_in_file", lambda _: functions)
    functions["alias"] = offset, libraries.HIDDEN_FUNCTION
    assert find(path, "alias") == find(path, exported) > 0
    assert find(path, "absent") is None
    functions[exported] = offset + 16, libraries.EXPORTED_FUNCTION
    assert find(path, "alias") is None
