import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import fastbp as fb
from tests.helpers import ROOT, assert_close

pytest.importorskip("mpi4py")

SET_UP = """
import json, sys
import numpy as np, fastbp as fb
fb.mpi.start()
from mpi4py import MPI
rank, rng, path = MPI.COMM_WORLD.rank, np.random.default_rng(0), sys.argv[1]
x, y, weights = rng.standard_normal((43, 6, 2)), rng.integers(3, size=43), rng.random(43)

def new_trainer(*hidden):
    net = fb.Network([fb.Conv1d(4, 3), *hidden, fb.Tanh(), fb.Flatten(), fb.Dense(3)], (6, 2), np.float64, seed=rank)
    optimizer = fb.Adam(0.01, clip_norm=0.5, schedule=fb.StepLR(3, 0.5))
    return fb.Trainer(net, fb.CrossEntropy(weight=[1, 2, 5]), optimizer)
"""


def mpiexec(ranks, script, path=""):
    launcher = Path(sys.executable).with_name("mpiexec")
    command = [launcher, "-n", str(ranks), sys.executable, "-c", SET_UP + textwrap.dedent(script), path]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=ROOT)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_equal_one_process_and_one_of_them_prints_and_saves(tmp_path, ranks):
    """Batches of 7 are uneven, and the last, of one row, leaves ranks without any."""
    script = """
        trainer = new_trainer()
        history = trainer.fit(x, y, 2, 7, sample_weight=weights, validation=(x, y), metrics=["accuracy"])
        trainer.save(path)
        trainer = fb.Trainer.load(path)
        trainer.net.load_state_dict({name: value + rank for name, value in trainer.net.state_dict().items()})
        history["step"] = [trainer.step(x[:5], y[:5])]
        trainer.net.save(path)
        print(json.dumps(history))
    """
    one, many = (mpiexec(count, script, tmp_path / str(count)) for count in (1, ranks))
    assert (one.returncode, many.returncode) == (0, 0), many.stderr
    assert many.stderr.count("epoch 2/2:   0%") == 1
    for name, values in json.loads(one.stdout).items():
        assert_close(json.loads(many.stdout)[name], values, 1e-9)
    for name, values in fb.load(tmp_path / "1").state_dict().items():
        assert_close(fb.load(tmp_path / str(ranks)).state_dict()[name], values, 1e-9)


def test_ranks_stay_equal_under_batch_norm_and_dropout_and_all_skip_a_bad_step():
    script = """
        trainer = new_trainer(fb.BatchNorm(), fb.Dropout())
        trainer.fit(x, y, 2, 8, progress=False)
        state = lambda: b"".join(array.tobytes() for array in trainer.net.state_dict().values())
        before, x[40] = state(), np.nan
        try:
            trainer.step(x, y)
        except FloatingPointError as error:
            print(error)
        assert len({before, *MPI.COMM_WORLD.allgather(state())}) == 1
    """
    result = mpiexec(2, script)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("on rank 1, ")
    assert "at step 13, which was not taken: row 40 of x" in result.stdout


@pytest.mark.parametrize(
    ("on_rank_1", "message"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("y[3] = 7", "row 3"),
        ("sys.exit()", "rank 1 is exiting"),
        ("x, y = x[:20], y[:20]", "rank 1 is training on rows 16 to 20"),
        ("fb.Network([], 1).save(path)", "rank 1 is saving"),
        ("import os; os.kill(os.getpid(), 9)", ""),
    ],
)
def test_trouble_on_one_rank_ends_them_all(tmp_path, on_rank_1, message):
    script = f"""
        if rank == 1:
            {on_rank_1}
        new_trainer().fit(x, y, 2, 8, progress=False)
    """
    result = mpiexec(2, script, tmp_path / "model")
    assert result.returncode
    assert message in result.stderr
