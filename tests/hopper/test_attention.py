import pytest
import torch

import fusedvit
from tests.hopper.tiles import tiles_of
from tests.kernels.attending import (
    BF16,
    assert_close,
    cu_seqlens_of,
    draw,
    packed,
    public,
    softmax_attention,
    with_scores,
)
from tests.support import DEVICE, launches, same_bits

slow = pytest.mark.slow
CASES = [(packed, 72), *(pytest.param(*case, marks=slow) for case in [(packed, 64), (public, 72), (public, 64)])]


@pytest.mark.parametrize(("way", "size"), CASES)
def test_every_tile_gives_the_same_right_bits_between_nan_with_a_redo(way, size, reseed):
    lengths = [4, 37, 200, 0, 37, 132]
    q, k, v = draw(lengths, 2, size)
    k[240] = 300 * q[50]  # overflows
    q[41 + 130 : 41 + 140, 1] *= 30  # first scores far from zero, with no overflow
    sound = torch.ones(len(q), dtype=torch.bool)
    for poisoned in (slice(4, 41), slice(241, 278)):
        q[poisoned], k[poisoned], v[poisoned], sound[poisoned] = torch.nan, torch.nan, torch.nan, False
    results = []
    for number, tile in enumerate(tiles_of("attention", size)):
        for seed in range(3):
            reseed(10 * number + seed)
            out, exact, redone = way(q, k, v, lengths, tile)
            assert_close(out[sound], exact[sound])
            assert redone > 2 * 2  # the NaN segments', and the overflow
            results.append(out[sound])
    assert all(same_bits(result, results[0]) for result in results)
    alone = way(q[41:241], k[41:241], v[41:241], [200], tile)[0]
    assert same_bits(alone, out[41:241])


@pytest.mark.parametrize(("way", "size"), CASES)
def test_softmax_is_exact_far_from_zero(way, size):
    tile, scores = tiles_of("attention", size)[0], torch.zeros(150)
    for lead in (30, 100, 127, 135, 1000):
        scores[-1] = lead
        q, k, v, lengths = with_scores(scores, size, BF16, heads=2)
        assert torch.equal(way(q, k, v, lengths, tile)[0], v[-1:].expand_as(v))
    for level in (-1000.0, 0.0, 1000.0):
        out, exact, redone = way(*with_scores(torch.full((150,), level), size, BF16, heads=2), tile)
        assert_close(out, exact)
        assert redone == 0


@slow
@pytest.mark.parametrize(("way", "size"), CASES)
def test_lengths_around_tile_edges_with_sixteen_heads(way, size):
    lengths = [1, 63, 64, 65, 0, 129, 193]
    for tile in tiles_of("attention", size):
        assert_close(*way(*draw(lengths, 16, size), lengths, tile)[:2])


@slow
@pytest.mark.parametrize("size", [72, 64])
def test_varlen_attention_reads_a_fused_qkv_in_place_at_pytorchs_error(size):
    q, k, v = torch.randn(200, 3, 2, size, generator=torch.Generator().manual_seed(0)).to(DEVICE, BF16).unbind(1)
    q *= 6  # on sharp scores a scale that was rounded into q would show
    exact, theirs = (
        softmax_attention(q, k, v, [200]),
        fusedvit.varlen_attention(q, k, v, cu_seqlens_of([200]), 200, "torch"),
    )
    fusedvit.varlen_attention(q, k, v, cu_seqlens_of([200]), 200, "triton")
    with launches() as names:
        ours = fusedvit.varlen_attention(q, k, v, cu_seqlens_of([200]), 200, "triton")
    assert names == ["tails"] * (size == 72) + ["work_list", "attention"]
    assert same_bits(ours, public(q, k, v, [200], tiles_of("attention", size)[0])[0])
    assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()
