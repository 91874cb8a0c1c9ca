"""CPUs that the tests may not be running on, and what is installed."""

import platform
import re

import pytest

import fastbp as fb
from tests.helpers import ROOT, run_python

# Traces a step for another CPU, and turns each kernel into that CPU's assembly in place of running it.
CROSS_COMPILE = """
    from unittest import mock
    import numba, numpy as np
    from llvmlite import binding as llvm
    numba.njit(lambda: 0)()  # sets Numba up for the host
    with mock.patch.object(llvm, "get_process_triple", lambda: {triple!r}):
        with mock.patch.object(numba.config, "CPU_FEATURES", {features!r}):
            import fastbp as fb
    from fastbp.runtime import compiler, pipeline, pool, segment
    from tests.helpers import training_program

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple({triple!r}).create_target_machine(features={features!r})

    def assemble(function, description):
        plain = getattr(function, "py_func", function)
        lowered = pipeline.lowered(plain, compiler.numba_types(description), compiler.OPTIONS)
        module = llvm.parse_assembly(lowered.library.get_llvm_str())
        module.triple, module.data_layout = {triple!r}, str(machine.target_data)
        print(machine.emit_assembly(module))
        return 0

    layers = [fb.Conv2d(32, 3), fb.BatchNorm(), fb.GELU(), fb.MaxPool2d(2), fb.Flatten(), fb.Dense(70), fb.Softmax()]
    layers += [fb.LayerNorm(), fb.Dense(2), fb.Dropout(), fb.ReLU()]
    with mock.patch.object(segment, "entry_address", assemble), mock.patch.object(pool, "entry_address", assemble):
        training_program(layers, (18, 18, 32)).segments()
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="llvmlite has both back ends on x86-64")
@pytest.mark.parametrize(
    ("triple", "features", "instructions"),
    [
        ("aarch64-unknown-linux-gnu", "+neon", ["fmla\tv", "FPCR"]),
        ("x86_64-unknown-linux-gnu", "+avx512f,+avx512vl,+avx512dq,+avx512bw,+avx2,+fma", ["%zmm23", "{%k"]),
    ],
)
def test_the_kernels_compile_for(triple, features, instructions):
    assembly = run_python(CROSS_COMPILE.format(triple=triple, features=features)).stdout
    assert [instruction for instruction in instructions if instruction not in assembly] == []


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
    assert list(facts) == ["fastbp", "Python", "libraries", "CPU path", "threads", "other pools", "cache"]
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
