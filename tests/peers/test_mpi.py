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


def launch(ranks, *arguments):
    command = [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks), sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=ROOT)


def mpiexec(ranks, script, path=""):
    return launch(ranks, "-c", SET_UP + textwrap.dedent(script), path)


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
        ("x, y = x[:20], y[:20]", "the data differ between rank 0 and rank 1: the number of rows"),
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


def test_ranks_whose_data_differ_are_told_so():
    """Only the last of three ranks has other data, and sometimes only in a row of another rank's share."""
    script = """
        import pandas as pd
        from scipy import sparse

        def changed(array, row):
            array = array.copy()
            array[row] = 0 if rank == 2 else 1
            return array

        def shuffle_in_place(trainer, history):
            np.random.default_rng(rank // 2).shuffle(x)

        order = np.random.default_rng(rank // 2).permutation(43)
        flat = fb.Trainer(fb.Network([fb.Dense(3)], 43), fb.CrossEntropy(), fb.SGD())
        trainer, quiet = new_trainer(), {"batch_size": 8, "progress": False}
        calls = [
            lambda: trainer.step(x[order], y[order]),
            lambda: trainer.step(changed(x, (0, 3, 1)), y),
            lambda: trainer.step(x, y, weights if rank == 2 else None),
            lambda: trainer.fit(x[order[:30]], y[order[:30]], **quiet),
            lambda: trainer.fit(x, changed(y, 41), **quiet),
            lambda: trainer.fit(x, y, sample_weight=changed(weights, 17), **quiet),
            lambda: trainer.fit([(x, y), (changed(x, 5), y)], **quiet),
            lambda: trainer.fit(x, y, batch_size=8 + rank // 2, progress=False),
            lambda: flat.step(sparse.csr_array(np.eye(43)[order]), y),
            lambda: flat.step(pd.DataFrame(np.eye(43)[:, order]), y),
            lambda: trainer.fit(x, y, 2, callback=shuffle_in_place, **quiet),
        ]
        for call in calls:
            try:
                call()
            except ValueError as error:
                print(str(error).split(".")[0])
    """
    result = mpiexec(3, script)
    assert result.returncode == 0, result.stderr
    places = ["x, y", "x", "sample_weight", "x, y", "y", "sample_weight", "x"]
    places += ["the batch size, x, y", "x", "x", "x"]
    assert result.stdout.splitlines() == [f"the data differ between rank 0 and rank 2: {place}" for place in places]


@pytest.mark.parametrize("ranks", [2, 3])
def test_shares_that_cannot_stand_alone_give_the_result_of_one_process(ranks):
    script = """
        def trained(layers, loss, batches, frozen=()):
            net = fb.Network([fb.Flatten(), fb.Dense(4), *layers, fb.Dense(3)], (6, 2), np.float64, seed=0)
            net.forward(x)
            for position in frozen:
                net.freeze(position)
            trainer = fb.Trainer(net, loss, fb.SGD(0.1))
            losses = [trainer.step(*batch) for batch in batches]
            return {"losses": losses, **{name: array.tolist() for name, array in net.state_dict().items()}}

        few_rows = [(x[:rows], y[:rows]) for rows in (2, 3, 1, 2)]
        weightless_shares = [(x[:6], labels) for labels in ([0, 0, 0, 1, 2, 1], [1, 2, 0, 0, 0, 0], [0] * 6)]
        print(json.dumps([
            trained([fb.BatchNorm()], fb.CrossEntropy(), few_rows),
            trained([], fb.CrossEntropy([0, 1, 2], label_smoothing=0.1), weightless_shares),
            trained([fb.BatchNorm()], fb.CrossEntropy(), [(x[:7], y[:7])] * 5, frozen=[2]),
        ]))
    """
    one, many = (mpiexec(count, script) for count in (1, ranks))
    assert (one.returncode, many.returncode) == (0, 0), many.stderr
    for expected, actual in zip(json.loads(one.stdout), json.loads(many.stdout), strict=True):
        for name, values in expected.items():
            assert_close(actual[name], values)
    assert actual["2.running_var"] == expected["2.running_var"]  # frozen, so not even rounded


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_workers_of_a_rank_work_by_themselves(tmp_path, method):
    """Only rank 0 has a worker, which would wait for ever if it took itself for a rank."""
    script = f"""
        import multiprocessing

        def train_and_save():
            trainer = new_trainer()
            loss = trainer.step(x, y)
            trainer.save(path)
            return loss

        if __name__ == "__main__":
            losses = []
            if rank == 0:
                with multiprocessing.get_context({method!r}).Pool(1) as pool:
                    losses.append(pool.apply_async(train_and_save).get(100))
            print(json.dumps([*losses, new_trainer().step(x, y)]))
    """
    (tmp_path / "train.py").write_text(SET_UP + textwrap.dedent(script))
    result = launch(2, tmp_path / "train.py", tmp_path / "model")
    assert result.returncode == 0, result.stderr
    assert_close(*json.loads(result.stdout))
    assert fb.load(tmp_path / "model").output_shape == (3,)
