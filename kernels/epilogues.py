"""The arithmetic that both families share. It takes fp32 values and indices, and never touches memory.

**LayerNorm is split** between the GEMM that writes the residual and the GEMM that reads it:

    LN(x) W' + b  =  rstd * ((x * gamma) W' - mean * (W gamma))  +  (W beta + b)

The writer stores `x * gamma` beside `x`, each rounded once from its fp32 accumulator, and the moments of every
MOMENT_COLUMNS columns. `fold.py` computes `W gamma` and `W beta + b`. The reader multiplies by W as it is stored.
"""

import triton
import triton.language as tl

from fusedvit.kernels.language import Value, cos_sin, reciprocal, tanh

LOG2E = tl.constexpr(1.4426950408889634)
MOMENT_COLUMNS = tl.constexpr(128)
RESIDUAL_UNIT = tl.constexpr(16.0)  # of an fp16 residual: three more bits than bf16, and a range of 2^20

# In log2. Later keys may then score about 180 above the first block's best, and the best key still weighs 2^-60.
HEADROOM = tl.constexpr(60.0)
SMALLEST = tl.constexpr(2.0**-100)  # above this, what was flushed to zero is below fp32's rounding
LARGEST = tl.constexpr(2.0**120)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Right to the precision of DTYPE."""
    if ACTIVATION == "gelu_tanh":
        SLOPE: tl.constexpr = 0.7978845608028654
        if tl.bfloat16 == DTYPE:  # one special-function instruction, with an error of 2^-11
            half = 0.5 * x
            x = half * tanh(x * (x * x * (0.044715 * SLOPE) + SLOPE)) + half
        else:  # (1 + tanh(u)) / 2 as sigmoid(2u), which takes two and does not cancel
            STEEP: tl.constexpr = -2 * SLOPE * LOG2E
            x *= reciprocal(1.0 + tl.exp2(x * (x * x * (0.044715 * STEEP) + STEEP)))
    elif ACTIVATION == "gelu":
        # relu(x) - |x| Phi(-|x|), with a minimax fit of log2 Phi on [0, 6]. Within 2e-7 of the exact GELU, which is as
        # near as fp32's erf comes, in a third of its instructions.
        a = tl.minimum(tl.abs(x), 6.0)
        fit = ((2.90414573e-05 * a - 7.32312503e-04) * a + 7.95374531e-03) * a - 5.32050394e-02
        fit = ((fit * a - 0.458934873) * a - 1.15114498) * a - 0.999999106
        x = tl.where(x < 0, 0.0, x) - a * tl.exp2(fit)
    elif ACTIVATION == "silu":
        x *= reciprocal(1.0 + tl.exp2(x * -LOG2E))
    return x


@triton.jit
def row_moments(x: tl.tensor, inside: Value, count: Value) -> tuple:
    """Each row's mean and sum of squared deviations, over the `count` columns that are `inside`. None means all."""
    if inside is not None:
        x = tl.where(inside, x, 0.0)
    mean = tl.sum(x, 1) * (1.0 / count)
    deviations = x - mean[:, None]
    if inside is not None:
        deviations = tl.where(inside, deviations, 0.0)
    return mean, tl.sum(deviations * deviations, 1)


@triton.jit
def norm_terms(means: tl.tensor, squares: tl.tensor, part: tl.tensor, HIDDEN: tl.constexpr, EPS: tl.constexpr) -> tuple:
    """Each row's `rstd` and `-mean * rstd`, from `[rows, parts]` moments. Chan's formula cannot cancel."""
    sizes = tl.minimum(tl.maximum(HIDDEN - part * MOMENT_COLUMNS, 0), MOMENT_COLUMNS).to(tl.float32)[None, :]
    mean = tl.sum(means * sizes, 1) * (1.0 / HIDDEN)
    apart = means - mean[:, None]
    rstd = tl.rsqrt(tl.sum(squares + sizes * apart * apart, 1) * (1.0 / HIDDEN) + EPS)
    return rstd, -mean * rstd


@triton.jit
def finish_norm(
    product: tl.tensor, rstd: tl.tensor, shift: tl.tensor, w_gamma: tl.tensor, w_beta: tl.tensor
) -> tl.tensor:
    """`LN(x) W' + b` from `(x * gamma) W'`: two FMAs an element."""
    return product * rstd + (shift * w_gamma + w_beta)


@triton.jit
def rope_cos_sin(position_ids: tl.tuple, inv_freq: tl.tuple, DTYPE: tl.constexpr) -> tuple:
    """From each patch's (row, column), as `[rows, 1]`, and each pair's frequency along both, as `[1, pairs]`."""
    return cos_sin(position_ids[0] * inv_freq[0] + position_ids[1] * inv_freq[1], DTYPE)


@triton.jit
def rotate(first: tl.tensor, second: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    """`[rows, 2 * pairs]`, with rotary partners side by side."""
    turned = tl.join(first * cos - second * sin, second * cos + first * sin)
    return tl.reshape(turned, (first.shape[0], 2 * first.shape[1]))


@triton.jit
def in_range(main_size: tl.tensor, tail_size: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """Whether a row of attention under a fixed reference neither overflowed nor underflowed. NaN counts as out.

    The sizes are the sums of the magnitudes in its two accumulators.
    """
    return (main_size > SMALLEST) & (row_sum > SMALLEST) & (main_size + tail_size + row_sum < LARGEST)
