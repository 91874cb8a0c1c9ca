import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import fastbp as fb
from fastbp import engine
from fastbp.runtime.program import Program

settings.register_profile(
    "fastbp", deadline=None, derandomize=True, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("fastbp")


@pytest.fixture(autouse=True)
def hostile_runtime(monkeypatch):
    """Every run starts on a workspace full of NaN, and even tiny jobs are split three ways."""
    run = Program.run

    def poisoned_run(program, workspace, inputs, section="main", *arguments, **options):
        workspace.reserve(program.workspace_size)
        if section == "main":
            workspace.memory[: program.workspace_size] = 0xFF
        run(program, workspace, inputs, section, *arguments, **options)

    monkeypatch.setattr(Program, "run", poisoned_run)
    monkeypatch.setattr(engine, "PART_WORK", 1)
    fb.set_num_threads(3)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param
