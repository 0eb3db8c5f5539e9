"""The kernels of a deferred LayerNorm compile, and the tiles that may be picked do not spill."""

import pytest
from layer_norm_cases import CENTERING, bf16, with_moments
from test_kernel_build import HOPPER, stack_bytes

from fused_norm.kernels.gemm.candidates import configs_for
from fused_norm.kernels.gemm.spec import GemmSpec
from fused_norm.kernels.rows.config import RowSpec
from fused_norm.ops.gemm.launchers import FinalReduce, OurGemm
from fused_norm.ops.row_launcher import RowPass
from fused_norm.program.library import folding


def widest(spec):
    return OurGemm(spec, configs_for(spec, 8192)[0])


LAUNCHES = {
    "moments": widest(GemmSpec(bf16, 768, (768,), with_moments(), bias=True)),
    "final reduce": FinalReduce(4, False, (256, 8)),
    "folding": RowPass(RowSpec(768, folding(bf16, bf16, bf16, bf16))),
    "centering": widest(CENTERING["gelu"][0]),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_it_does_not_spill(name):
    assert stack_bytes(LAUNCHES[name].kernels(HOPPER)) == 0
