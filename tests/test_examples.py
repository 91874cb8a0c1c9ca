"""The examples that need no data set, and the code in the manual."""

import runpy

import pytest

import fastbp as fb
from tests.helpers import ROOT, run_page


@pytest.fixture(autouse=True)
def one_thread():
    fb.set_num_threads(1)


def last_number(example, capsys):
    runpy.run_path(str(ROOT / "examples" / example))
    return float(capsys.readouterr().out.split()[-1])


def test_four_kernels(capsys):
    assert last_number("four_kernels.py", capsys) > 0.9


def test_threads(capsys):
    assert last_number("threads.py", capsys) > 0.9


def test_own_loop(capsys):
    assert last_number("own_loop.py", capsys) < 0.05


def test_siamese(capsys):
    assert last_number("siamese.py", capsys) > 0.95


def test_variational_autoencoder(capsys):
    assert last_number("variational_autoencoder.py", capsys) < 0.05


def test_actor_critic(capsys):
    assert last_number("actor_critic.py", capsys) < 0.1


@pytest.mark.parametrize(
    "page", ["README.md", "docs/guide.md", "docs/functions.md", "docs/precision.md", "docs/performance.md"]
)
def test_the_manuals_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)
