"""Start-up time and peak memory beside PyTorch's, and the gain from a second thread: python -m race.resources"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from asv_benchmarks.cases import Job
from asv_benchmarks.workloads import WORKLOADS

TWO_STEPS = """
import resource, numpy as np
from asv_benchmarks.workloads import WORKLOADS
from race.contestants import CONTESTANTS
work = WORKLOADS[{workload!r}]
x = np.random.default_rng(0).standard_normal((2 * work.batch, *work.input_shape), np.float32)
CONTESTANTS[{contestant!r}](work, x, np.zeros(len(x), int))()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def new_process(workload, contestant, cache):
    """Seconds and peak megabytes, from the start of Python to the end of two steps."""
    command = [sys.executable, "-c", TWO_STEPS.format(workload=workload, contestant=contestant)]
    environment, start = {**os.environ, "NUMBA_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}, time.perf_counter()
    kilobytes = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    return time.perf_counter() - start, int(kilobytes) / 1024


def report(what, ours, theirs, unit):
    print(f"{what}: fastbp {ours:.3g} {unit}, PyTorch {theirs:.3g} {unit}, ratio {ours / theirs:.2f}", flush=True)


def scaling(workload):
    """The time of a step on one thread over that on two. They take turns."""
    setups, times = [Job("step", workload, threads=threads).prepare() for threads in (1, 2)], ([], [])
    while len(times[0]) < 7 or sum(times[0]) < 2:
        for step, own in zip(setups, times, strict=True):
            step()  # wakes the threads and fills their caches
            start = time.perf_counter()
            step()
            own.append(time.perf_counter() - start)
    return statistics.median(times[0]) / statistics.median(times[1])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        report("cold start", *(new_process("lenet5", name, cache)[0] for name in ("fastbp-step", "torch-compile")), "s")
        warm = [[new_process("lenet5", name, cache)[0] for name in ("fastbp-step", "torch")] for _ in range(5)]
        report("warm start", *map(statistics.median, zip(*warm, strict=True)), "s")
        new_process("resnet18", "fastbp-step", cache)
        ours, *theirs = (new_process("resnet18", name, cache)[1] for name in ("fastbp-step", "torch", "torch-nhwc"))
        report("peak memory of resnet18", ours, min(theirs), "MB")
    for name, work in WORKLOADS.items():
        if len(work.input_shape) > 1:
            print(f"{name}: two threads give {scaling(name):.2f}x", flush=True)
