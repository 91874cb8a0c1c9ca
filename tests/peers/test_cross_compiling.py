"""CPUs that the tests may not be running on."""

import platform

import pytest

from tests.helpers import run_python

pytest.importorskip("sklearn")
AVX512 = "+avx512f,+avx512vl,+avx512dq,+avx512bw,+avx512vnni,+avx2,+fma"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="llvmlite has both back ends on x86-64")
@pytest.mark.parametrize(
    ("target", "instructions", "unused"),
    [
        (("arm64-apple-darwin", "apple-m1", "+neon"), ["fmla.4s", "FPCR"], ["multiply_mixed"]),
        (("x86_64-unknown-linux-gnu", "znver4", AVX512), ["%zmm23", "{%k", "vpdpwssd\t%zmm"], []),
    ],
    ids=["Apple silicon", "AVX-512"],
)
def test_every_kernel_compiles_for(target, instructions, unused):
    script = f"import sys; sys.argv[1:] = {target}; import tests.peers.cross_compile"
    assembly = run_python(script).stdout
    assert [instruction for instruction in instructions if instruction not in assembly] == []
    assert assembly.splitlines()[-1] == f"never called: {unused}"
