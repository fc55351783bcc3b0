"""What the Hopper kernels share: rings of barriers, tensor maps, turns, and dependent launch."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor

from fusedvit.kernels.language import Value

# These were renamed after Triton 3.6.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
sync_partition = getattr(gl, "barrier", None) or gl.thread_barrier
PUBLIC_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))

# By number of consumers: registers for each thread at launch. The producer then gives most of its to the consumers.
LAUNCH_REGISTERS = {1: 128, 2: 168, 3: 128}


def options(consumers: int, *, dependent: bool) -> dict[str, Any]:
    """A `dependent` launch starts while the previous kernel drains, and may read only what an upload wrote."""
    return {"num_warps": 4, "maxnreg": LAUNCH_REGISTERS[consumers], "launch_pdl": dependent}


@functools.cache
def _shared_layout(box: tuple[int, ...], dtype: torch.dtype) -> Any:
    return gl.NVMMASharedLayout.get_default_for(list(box), gl.float16 if dtype == torch.float16 else gl.bfloat16)


def tensor_map(x: Tensor, box: Sequence[int], shape: Sequence[int] = (), strides: Sequence[int] = ()) -> Any:
    layout = _shared_layout(tuple(box), x.dtype)
    return TensorDescriptor(x, list(shape or x.shape), list(strides or x.stride()), list(box), layout)


def bounded_map(x: Tensor, box: Sequence[int]) -> Any:
    """For `bounded` coordinates: the hardware reads zeros, and drops writes, past the end of a run of rows."""
    ragged = create_ragged_descriptor(x, list(box))
    return tensor_map(x, ragged.block_shape, ragged.shape, ragged.strides)


@gluon.jit
def bounded(first: tl.tensor, length: tl.tensor, row: tl.tensor, column: tl.tensor) -> list:
    return [0x40000000, first + length, 0x40000000 - length + row, column]


@gluon.constexpr_function
def mma_layout(columns: int) -> Value:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.jit
def relabel(x: tl.tensor, LAYOUT: gl.constexpr) -> tl.tensor:
    """A change of layout that only renames registers. Any other would silently take shared memory."""
    return gl.convert_layout(x, LAYOUT, assert_trivial=True)


@gluon.jit
def buffers(COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> Value:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, COLUMNS], gl.bfloat16)
    return gl.allocate_shared_memory(gl.bfloat16, [COUNT, ROWS, COLUMNS], LAYOUT)


@gluon.jit
def as_box(buffer: Value, tensor_map: Value) -> Value:
    """The same bytes, in the shape and type that the map copies."""
    if PUBLIC_REINTERPRET:
        return buffer.reinterpret(tensor_map.dtype, tensor_map.block_shape, tensor_map.layout)
    else:
        return buffer._reinterpret(tensor_map.dtype, tensor_map.block_shape, tensor_map.layout)


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Value:
    bars = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(bars.index(i), count=ARRIVALS)
    return bars


@gluon.jit
def advance(stage: tl.tensor, phase: tl.tensor, STAGES: gl.constexpr) -> tuple:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def ptx(INSTRUCTION: gl.constexpr) -> None:
    gl.inline_asm_elementwise(INSTRUCTION + "; // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def read_then_await_previous_kernel(count: tl.tensor) -> tl.tensor:
    """Lets the next kernel start its prologue, and hides one load behind the wait for the previous kernel."""
    ptx("griddepcontrol.launch_dependents")
    value = gl.load(count)
    ptx("griddepcontrol.wait")
    return value


@gluon.jit
def await_turn(CONSUMER: gl.constexpr) -> None:
    """Named barriers 8 and up, each between two warpgroups. Triton takes the lower ones."""
    gl.inline_asm_elementwise("bar.sync $1, 256; // $0", "=r,r", [gl.to_tensor(8 + CONSUMER)], gl.int32, False, 1)


@gluon.jit
def give_turn(CONSUMER: gl.constexpr) -> None:
    gl.inline_asm_elementwise("bar.arrive $1, 256; // $0", "=r,r", [gl.to_tensor(8 + CONSUMER)], gl.int32, False, 1)
