"""Other libraries' pools."""

import pytest

from tests.helpers import run_python

pytest.importorskip("torch")
pytest.importorskip("joblib")


@pytest.mark.parametrize("backend", ["loky", "threading", "multiprocessing"])
def test_joblib(threading_layer, backend):
    script = f"""
        from joblib import Parallel, delayed
        from tests.jobs import train
        in_workers = lambda: Parallel(2, {backend!r})(delayed(train)() for _ in range(2))
        print(len({{*in_workers(), train(), *in_workers()}}))
    """
    assert run_python(script, **threading_layer).stdout.split() == ["1"]


def test_a_data_loader_whose_workers_use_fastbp_too(threading_layer):
    script = """
        import torch
        from torch.utils.data import DataLoader, TensorDataset
        torch.set_num_threads(2)
        (torch.ones(2000, 2000) + 1).sum()  # starts OpenMP's threads, before fastbp is even imported

        def train_in_worker(_):
            from tests.jobs import train
            return train()

        forked = {"num_workers": 2, "multiprocessing_context": "fork"}
        in_workers = lambda: list(DataLoader(range(2), collate_fn=train_in_worker, timeout=200, **forked))
        before = in_workers()
        torch.set_num_threads(3)
        from tests.jobs import X, Y, digest, new_trainer, train
        loaded, direct = new_trainer(), new_trainer()
        loaded.fit(DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 32, **forked), epochs=2)
        direct.fit(X, Y, epochs=2, batch_size=32, shuffle=False)
        print(len({*before, train(), *in_workers()}), digest(loaded.net) == digest(direct.net), torch.get_num_threads())
    """
    assert run_python(script, **threading_layer).stdout.split() == ["1", "True", "3"]
