"""Inputs, exact results and both ways into the attention kernels, for either family."""

import itertools
import math

import torch

from fusedvit.kernels import heads, schedule, varlen
from fusedvit.kernels.fused import kernels_for
from fusedvit.kernels.libraries import SeqLens
from tests.support import DEVICE, worst_row

SMS = 3  # so that each persistent program takes several tiles
BF16 = torch.bfloat16


def cu_seqlens_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def draw(lengths, heads=1, size=72, dtype=BF16):
    """q, k and v, each with NaN before and after it, between its tokens and between its heads."""
    tokens = sum(lengths)
    memory = torch.full((3, tokens + 400, heads + 1, size + 8), torch.nan, dtype=dtype, device=DEVICE)
    views = memory[:, 200:-200, :heads, :size]
    views.copy_(torch.randn(views.shape, generator=torch.Generator().manual_seed(tokens)))
    return views.unbind()


def softmax_attention(q, k, v, lengths, scale=None):
    parts = []
    for qs, ks, vs in zip(*(x.double().split(lengths) for x in (q, k, v)), strict=True):
        weights = (torch.einsum("qhd,khd->hqk", qs, ks) * (scale or q.shape[2] ** -0.5)).softmax(-1)
        parts.append(torch.einsum("hqk,khd->qhd", weights, vs))
    return torch.cat(parts)


def portable_tile(like):
    return varlen.tile_for("portable", like, len(like))


def public(q, k, v, lengths, tile=None):
    """The result, its exact value, and how many tiles were redone."""
    redone = torch.zeros((), dtype=torch.int32, device=DEVICE)
    seqlens = SeqLens(cu_seqlens_of(lengths), max(lengths), DEVICE)
    out = varlen.attend(q, k, v, seqlens, tile or portable_tile(q), SMS, redone)
    return out, softmax_attention(q, k, v, lengths), int(redone)


def packed(q, k, v, lengths, tile=None):
    """The same through the encoder's layout: q scaled beforehand, and tails that carry."""
    (tokens, count, size), tile = q.shape, tile or portable_tile(q)
    memory = q.new_full((heads.packed_size(3 * count, tokens + 64, size),), torch.nan)
    parts = heads.Heads.packed(memory, 3 * count, tokens + 64, size)
    parts.fill(q, k, v)
    q = (q.float() * heads.softmax_scale(size)).to(q.dtype)  # the rounding is the QKV kernel's, not attention's
    work = schedule.work_list(cu_seqlens_of(lengths).to(DEVICE), tokens, tile.rows)
    redone = torch.zeros((), dtype=torch.int32, device=DEVICE)
    guarded = q.new_full((tokens + 1, count, size), torch.nan)
    out = guarded[:-1]
    kernels_for(tile)[1].prepare(*parts.thirds(), out, work, tile, SMS, packed=True, redone=redone)()
    assert guarded[-1].isnan().all()
    return out, softmax_attention(q, k, v, lengths, scale=math.log(2)), int(redone)


def assert_close(out, exact):
    """In 16 bits, within two roundings: of the weights, and of the result."""
    assert worst_row(out, exact) <= (5e-5 if out.dtype == torch.float32 else torch.finfo(out.dtype).eps * 0.75)


def with_scores(scores, size, dtype, heads=1):
    """Every query gives key j about `scores[j]`, in natural units, plus a little noise."""
    q, k, v = draw([len(scores)], heads, size, dtype)
    q[..., 0], k[..., 0] = 8.0, (scores * size**0.5 / 8).to(DEVICE)[:, None]
    return q, k, v, [len(scores)]
