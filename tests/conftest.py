import ctypes

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import fastbp as fb
from fastbp import engine
from fastbp.runtime.program import Program
from fastbp.runtime.segment import Segment

settings.register_profile(
    "fastbp", deadline=None, derandomize=True, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("fastbp")


@pytest.fixture(autouse=True)
def hostile_runtime(monkeypatch):
    """Every run starts on a workspace full of NaN, and even tiny jobs are split three ways."""
    segments, launch = Program.segments, Segment.launch

    def marked_segments(program, section="main"):
        found = segments(program, section)
        if section == next(iter(program.plan.sections)):  # the later ones build on what it leaves
            found[0].poisoned_bytes = program.workspace_size
        return found

    def poisoned_launch(segment, inputs, options=None):
        ctypes.memset(inputs[0], 0xFF, getattr(segment, "poisoned_bytes", 0))
        launch(segment, inputs, options)

    monkeypatch.setattr(Program, "segments", marked_segments)
    monkeypatch.setattr(Segment, "launch", poisoned_launch)
    monkeypatch.setattr(engine, "PART_WORK", 1)
    fb.set_num_threads(3)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(params=["omp", "workqueue"])
def threading_layer(request):
    """The environment of a subprocess, for each of Numba's threading layers."""
    return {"NUMBA_THREADING_LAYER": request.param}
