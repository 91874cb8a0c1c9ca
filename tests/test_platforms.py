"""What is installed."""

import re

import pytest

import fastbp as fb
from fastbp.simd.cpu import PAIRS
from tests.helpers import ROOT, run_python


@pytest.mark.parametrize(
    ("part", "package"), [("sklearn", "scikit-learn"), ("torch", "torch"), ("onnx", "onnx"), ("mpi", "mpi4py")]
)
def test_a_missing_extra_is_named(part, package):
    script = f"""
        import sys
        sys.modules.update(sklearn=None, torch=None, onnx=None, mpi4py=None)
        try:
            import fastbp.{part}
        except ImportError as error:
            print(error)
    """
    assert run_python(script).stdout.strip().endswith(f"pip install {package}")


def test_show_config(capsys):
    fb.show_config()
    facts = dict(line.split(":", 1) for line in capsys.readouterr().out.splitlines())
    assert list(facts) == [
        "fastbp",
        "Python",
        "libraries",
        "CPU path",
        "mixed precision",
        "threads",
        "other pools",
        "cache",
    ]
    assert ("gains nothing" in facts["mixed precision"]) == (PAIRS.speed == 1)
    assert facts["threads"].split()[0] == "3,"


NEWER_NUMBA = """
    import sys, numba
    numba.version_info = numba.version_info._replace(short=(9, 0))
    {damage}
    import fastbp as fb
    from fastbp.runtime import compiler
    trainer = fb.Trainer(fb.Network([fb.Dense(9), fb.ReLU(), fb.Dense(1)], 2, seed=0), fb.MSE(), fb.SGD(0.1))
    print(compiler.toolchain().__name__, *(trainer.step([[1, 2], [3, 4]], [[0], [1]]) for _ in range(2)))
"""


def test_a_newer_numba_is_tried_and_if_its_internals_have_changed_the_losses_stay_the_same():
    damage = "from numba.core import codegen; del codegen.CPUCodeLibrary.serialize_using_object_code"
    usual, changed = (run_python(NEWER_NUMBA.format(damage=each)).stdout.split() for each in ("", damage))
    assert (usual[0], changed[0]) == ("fastbp.runtime.pipeline", "fastbp.runtime.public_way")
    assert usual[1:] == changed[1:]


def test_the_version_is_the_changelogs_newest():
    assert re.search("^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)[1] == fb.__version__
