"""The few operations that differ between a GPU and Triton's interpreter. No other kernel code knows which one runs."""

from typing import Any

import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)
# The compiler evaluates annotations, and knows only its own types. This is its `Any`: a descriptor, a tuple or None.
Value = tl.core.base_value


@triton.constexpr_function
def next_power_of_2(n: int) -> int:
    """Not Triton's own, which SGLang replaces by a function that a kernel cannot call."""
    return 1 << (n - 1).bit_length()


if not INTERPRETED:
    span = tl.range

    @triton.jit
    def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
        return tl.dot(a, b, total, input_precision="ieee")  # only fp32 reads this, and must not become tf32

    @triton.jit
    def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
        return x.to(DTYPE)

    @triton.jit
    def reciprocal(x: tl.tensor) -> tl.tensor:
        """One instruction, right to 1 ulp. `1 / x` also guards against subnormal results."""
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)

    @triton.jit
    def tanh(x: tl.tensor) -> tl.tensor:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)

    @triton.jit
    def cos_sin(angle: tl.tensor, DTYPE: tl.constexpr) -> tuple:
        """Right to the precision of DTYPE. The hardware's error is about the fp32 rounding of the angle itself."""
        if tl.float32 == DTYPE:
            return tl.cos(angle), tl.sin(angle)
        else:
            cos = tl.inline_asm_elementwise("cos.approx.ftz.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
            return cos, tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)

else:
    # Plain functions on the interpreter's numpy arrays. Its own bf16 is raw uint16: products of it are garbage, and
    # its casts truncate. So kernels do no arithmetic in bf16, and go through `dot` and `rounded`.
    import numpy as np
    import torch
    from triton.runtime.interpreter import TensorHandle

    def _values(x: Any) -> np.ndarray:
        data = x.handle.data
        return (data.astype(np.uint32) << 16).view(np.float32) if x.dtype == tl.bfloat16 else data

    def _tensor(data: np.ndarray, dtype: Any) -> Any:
        return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))

    def span(*bounds: Any) -> range:
        """`range` over run-time scalars, which Triton 3.6 cannot convert under numpy 2.4."""
        return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))

    def dot(a: Any, b: Any, total: Any) -> Any:
        # Like a tensor core, and unlike an fp32 BLAS, this gives a row the same bits wherever it lies in a tile.
        product = _values(a).astype(np.float64) @ _values(b).astype(np.float64)
        return _tensor((product + total.handle.data).astype(np.float32), tl.float32)

    def rounded(x: Any, DTYPE: Any) -> Any:
        if tl.bfloat16 != DTYPE:
            return x.to(DTYPE)
        return _tensor(torch.tensor(x.handle.data, device="cpu").bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def reciprocal(x: Any) -> Any:
        return 1.0 / x

    def tanh(x: Any) -> Any:
        return _tensor(np.tanh(x.handle.data), tl.float32)

    def cos_sin(angle: Any, DTYPE: Any) -> tuple:
        return tl.cos(angle), tl.sin(angle)
