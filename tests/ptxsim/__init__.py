"""Run compiled Triton and Gluon kernels on CPU tensors, by simulating their PTX warp by warp.

    from tests import ptxsim
    ptxsim.install(arch=90, sms=3)      # not together with TRITON_INTERPRET
    kernel[grid](cpu_tensor, ...)

It raises `Fault` on a deadlock, on an access outside a tensor's storage, on reading shared memory that a copy is still
filling or that was not fenced, and on changing shared memory under a product or a store. Warps run in a seeded random
order, each until it blocks, and copies land late, so a missing barrier usually shows. Programs run one after another.

It says nothing of speed, of what ptxas does to the PTX, or of memory order between programs. Products are summed in
fp32 by numpy, so the last bits differ from a GPU's.
"""

from tests.ptxsim.driver import install
from tests.ptxsim.memory import Fault

__all__ = ["Fault", "install"]
