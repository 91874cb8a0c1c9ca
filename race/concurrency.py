"""Threads, interruptions, large data and MPI.

python -m race.concurrency
mpiexec -n 2 python -m race.concurrency mpi
"""

import itertools
import os
import signal
import sys
import tempfile
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import fastbp as fb
from asv_benchmarks.cases import Job, normal
from asv_benchmarks.shared_cores import CALLS, LIBRARIES, NETWORKS, cost_in_turns, mean_seconds, network_gradients
from race.steps import seconds_a_call, take_turns


def seconds(call):
    call()
    return seconds_a_call(call, 1.0)


def at_once(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def fitting(workload, steps):
    job = Job("step", workload, steps * Job("step", workload).work.batch, threads=1)
    return partial(job.trainer().fit, *job.data(), batch_size=job.work.batch, progress=False)


def python_threads():
    for workload, steps in (("mlp", 100), ("convnet", 8)):
        first, second = fitting(workload, steps), fitting(workload, steps)
        gain = 2 * seconds(first) / seconds(partial(at_once, first, second))
        print(f"{workload}: two Python threads, each with a threads=1 network, give {gain:.2f}x")
    load = partial(np.random.default_rng(0).standard_normal, 15_000_000)
    apart, together = seconds(first) + seconds(load), seconds(partial(at_once, first, load))
    print(f"a loader thread: {apart * 1e3:.0f} ms of loading and training take {together * 1e3:.0f} ms")


def other_pools():
    for library in LIBRARIES:
        costs = (f"{name} {cost_in_turns(name, library):.2f}" for name in CALLS)
        print(f"in turns with {library}, over the two apart:", ", ".join(costs), flush=True)


def four_kernels():
    for size, dtype in itertools.product(NETWORKS, ("float32", "float64")):
        ours, plain = (network_gradients(size, kernels, dtype) for kernels in ("fastbp", "numpy"))
        mean_seconds(ours, seconds=0.1)  # compiles what runs on NumPy's threads
        ours, plain = mean_seconds(ours, seconds=1), mean_seconds(plain, seconds=1)
        print(f"{size} network in {dtype}: {ours * 1e3:.3g} ms, plain NumPy {plain * 1e3:.3g} ms, {plain / ours:.2f}x")


def ctrl_c():
    trainer, data, waits = Job("step", "mlp").trainer(), Job("step", "mlp", 50_000).data(), []
    trainer.fit(*data, progress=False)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for delay in np.linspace(0.1, 0.4, 20):
        try:
            start = time.perf_counter()
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
            trainer.fit(*data, epochs=10**6, progress=False)
        except KeyboardInterrupt:
            waits.append(time.perf_counter() - start - delay)
    print(f"Ctrl-C: the longest of {len(waits)} waits was {max(waits) * 1e3:.0f} ms")


def memory_maps():
    trainer = Job("step", "mlp").trainer()
    for rows in (100_000, 1_000_000):
        with tempfile.TemporaryFile() as file:
            x, y = np.memmap(file, np.uint8, "w+", shape=(rows, 784)), np.zeros(rows, np.uint8)
            x[:] = 1
            epoch = partial(trainer.fit, x, y, progress=False)
            taken = seconds(epoch)
            tracemalloc.start()
            epoch()
            print(f"{rows:,} mapped rows: {taken:.2f} s an epoch, {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB")
            tracemalloc.stop()


def memory_limit():
    """The four kernels on arrays far larger than the caches, counting each byte once, in turns with plain loops."""
    import torch

    x, z = normal(256, 32, 32, 128), normal(256, 32, 32, 128)
    rows, out = fb.ops.im2row(x, 3, 1, 1), np.empty_like(x)
    source, target = torch.from_numpy(rows), torch.empty(rows.shape)
    plain = {"fill": (partial(target.fill_, 1), 1), "copy": (partial(torch.neg, source, out=target), 2)}
    for name, call, moved in [
        ("im2row", partial(fb.ops.im2row, x, 3, 1, 1, out=rows), x.nbytes + rows.nbytes),
        ("col2im", partial(fb.ops.col2im, rows, x.shape, 3, 1, 1, out=out), x.nbytes + rows.nbytes),
        ("bias_grad", partial(fb.ops.bias_grad, rows.reshape(-1, 128)), rows.nbytes),
        ("hadamard", partial(fb.ops.hadamard, x, z, "relu", out=out), 3 * x.nbytes),
    ]:
        rounds = [take_turns([call, *(loop for loop, _ in plain.values())]) for _ in range(3)]
        shares = {
            kind: np.median([moved / times[call] / (arrays * rows.nbytes / times[loop]) for times in rounds])
            for kind, (loop, arrays) in plain.items()
        }
        print(f"{name}:", ", ".join(f"{share:.0%} of a {kind}'s rate" for kind, share in shares.items()))


def mpi():
    fb.mpi.start()
    for workload in ("mlp", "convnet", "resnet20"):
        trainer, batch = Job("step", workload, threads=1).trainer(), Job("step", workload).data()
        times = [seconds_a_call(partial(trainer.step, *batch), 0) for _ in range(30)]  # as many on every rank
        print(f"{workload}: {np.median(times) * 1e3:.3g} ms a step, with one thread a rank")


if __name__ == "__main__":
    usual = ["python_threads", "other_pools", "four_kernels", "ctrl_c", "memory_maps", "memory_limit"]
    for name in sys.argv[1:] or usual:
        globals()[name]()
