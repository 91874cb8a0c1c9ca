import ctypes
import sys
import weakref

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import fastbp as fb
from fastbp.runtime import sizing, trading
from fastbp.runtime.program import Program
from fastbp.runtime.segment import Segment
from fastbp.tools import plan_check

MOST_CHECKED = 2**26  # bytes of workspace: the checker takes six times as many

settings.register_profile(
    "fastbp", deadline=None, derandomize=True, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("fastbp")


def pytest_addoption(parser):
    parser.addoption("--sweep", type=int, metavar="N", help="sweep N random networks, and every thread count")


def pytest_generate_tests(metafunc):
    count = metafunc.config.getoption("sweep")
    if "sweep_seed" in metafunc.fixturenames:
        metafunc.parametrize("sweep_seed", range(count or 48))
    if "graph_seed" in metafunc.fixturenames:
        metafunc.parametrize("graph_seed", range(count or 24))
    if "sweep_threads" in metafunc.fixturenames:
        metafunc.parametrize("sweep_threads", range(1, 129) if count else [2, 9, 16, 61, 128])


@pytest.fixture(autouse=True)
def hostile_runtime(monkeypatch, request):
    """Every run starts on a workspace full of NaN, and even tiny jobs are split three ways, and traded.

    The plan checker sees every plan for its largest batch, and again for each batch size that it is run with.
    """
    start, segments, launch = Program.__init__, Program.segments, Segment.launch
    is_huge = request.node.get_closest_marker("huge")

    def check(program, batch):
        if batch not in program.checked and program.workspace_size < MOST_CHECKED and not is_huge:
            plan_check.check(program, batch)
            program.checked.add(batch)

    def checked_start(program, plan):
        start(program, plan)
        program.checked = set()
        check(program, plan.capacity)

    def marked_segments(program, section="main"):
        found = segments(program, section)
        for segment in found:
            segment.program = weakref.ref(program)
        if section == next(iter(program.sections)):  # the later ones build on what it leaves
            found[0].poisoned_bytes = program.workspace_size
        return found

    def poisoned_launch(segment, inputs, options=None):
        if program := segment.program():
            check(program, inputs[1])
        ctypes.memset(inputs[0], 0xFF, getattr(segment, "poisoned_bytes", 0))
        launch(segment, inputs, options)

    monkeypatch.setattr(Program, "__init__", checked_start)
    monkeypatch.setattr(Program, "segments", marked_segments)
    monkeypatch.setattr(Segment, "launch", poisoned_launch)
    monkeypatch.setattr(sizing, "PART_WORK", 1)
    monkeypatch.setattr(trading, "LEAST_WORK", 1)
    fb.set_num_threads(3)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(params=["omp", "workqueue"] if sys.platform == "linux" else ["workqueue"])
def threading_layer(request):
    """The environment of a subprocess, for each of Numba's threading layers."""
    return {"NUMBA_THREADING_LAYER": request.param}
