"""`python -m tests.cross_compile TRIPLE CPU FEATURES` prints every kernel's assembly for another machine."""

import sys
from unittest import mock

import numba
import numpy as np
from llvmlite import binding as llvm

triple, cpu, features = sys.argv[1:]
numba.njit(lambda: 0)()  # sets Numba up for the host
with mock.patch.object(llvm, "get_process_triple", lambda: triple), mock.patch("numba.config.CPU_FEATURES", features):
    import fastbp as fb
    import fastbp.ops

from fastbp.runtime import compiler, footprints, pipeline  # noqa: E402
from tests.networks import LAYERS, NETWORKS  # noqa: E402

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features)
seen = set()


@numba.cfunc("void(voidptr)")
def do_nothing(words):
    pass


def assemble(function, description, parallel):
    """In place of running it. Each kernel takes its first types."""
    plain = getattr(function, "py_func", function)
    if plain not in seen:
        seen.add(plain)
        lowered = pipeline.lowered(plain, compiler.numba_types(description), compiler.OPTIONS)
        module = llvm.parse_assembly(lowered.library.get_llvm_str())
        module.triple, module.data_layout = triple, str(machine.target_data)
        print(machine.emit_assembly(module))
    return do_nothing.address


def step(layers, shape, loss=None, optimizer=None, batch=64, precision="full", **options):
    net = fb.Network(layers, shape, precision=precision)
    trainer = fb.Trainer(net, loss or fb.MSE(), optimizer or fb.SGD(), **options)
    trainer.fit(
        np.zeros((batch, *net.input_shape)), np.ones((batch, *net.output_shape)), batch_size=batch, progress=False
    )


with mock.patch.object(compiler, "_load_or_build", assemble):
    fb.set_num_threads(2)
    for layers, shape in [*(([layer], shape) for layer, shape in LAYERS), *NETWORKS.values()]:
        step([fb.Scale(), *layers] if len(layers) == 1 and not layers[0].takes_ids else layers, shape)
    step([fb.Dense(1024), fb.ReLU(), fb.Dense(1024)], 1024, batch=256, precision="mixed")
    step([fb.Conv2d(256, 3)], (18, 18, 256), precision="mixed")
print(sorted(kernel.__name__ for kernel in footprints.FOOTPRINTS.keys() - seen), file=sys.stderr)
