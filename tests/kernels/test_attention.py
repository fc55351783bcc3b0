"""The portable attention kernel, and `varlen_attention`."""

import pytest
import torch

import fusedvit
from fusedvit.kernels import schedule
from tests.kernels.attending import (
    BF16,
    assert_close,
    cu_seqlens_of,
    draw,
    packed,
    portable_tile,
    public,
    softmax_attention,
    with_scores,
)
from tests.support import DEVICE, DTYPES, launches, same_bits, worst_row


@pytest.mark.parametrize("way", [public, packed])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [72, 64])
def test_each_segment_attends_to_itself_amid_nan(way, dtype, size):
    lengths = [4, 60, 68, 132]
    out, exact, redone = way(*draw(lengths, 2, size, dtype), lengths)
    assert_close(out, exact)
    assert redone == 0


@pytest.mark.parametrize("way", [public, packed])
def test_lengths_around_tile_edges_and_empty_segments(way):
    lengths = [0, 1, 63, 64, 65, 0, 0, 127, 128, 129, 257, 0]
    assert_close(*way(*draw(lengths, dtype=torch.float32), lengths)[:2])


@pytest.mark.parametrize("size", [4, 8, 16, 20, 24, 32, 40, 80, 88, 96, 128, 136, 256])
def test_other_head_sizes(size):
    lengths = [5, 35]
    assert_close(*public(*draw(lengths, 2, size), lengths)[:2])


@pytest.mark.parametrize("change", [{"tma": False}, {"rows": 64, "columns": 32, "hold_queries": False}])
def test_other_tiles_redo_and_all(change):
    lengths = [140, 7]
    q, k, v = draw(lengths)
    k[139] = 300 * q[3]
    out, exact, redone = public(q, k, v, lengths, portable_tile(q)._replace(**change))
    assert_close(out, exact)
    assert redone > 0


@pytest.mark.parametrize("way", [public, packed])
@pytest.mark.parametrize(("dtype", "size"), [(BF16, 72), (torch.float32, 72), (torch.float16, 72), (BF16, 64)])
def test_a_last_key_far_above_the_rest_is_redone_exactly(way, dtype, size):
    scores = torch.zeros(150)
    scores[-1] = 1000
    q, k, v, lengths = with_scores(scores, size, dtype)
    out, _, redone = way(q, k, v, lengths)
    assert torch.equal(out, v[-1:].expand_as(out))
    assert (redone > 0) == (dtype != torch.float16)  # fp16 is online from the start


@pytest.mark.parametrize("way", [public, packed])
@pytest.mark.parametrize("level", [-1000, 1000])
def test_a_common_offset_needs_no_redo(way, level):
    out, exact, redone = way(*with_scores(torch.full((150,), float(level)), 72, BF16))
    assert_close(out, exact)
    assert redone == 0


@pytest.mark.parametrize("way", [public, packed])
@pytest.mark.parametrize("size", [72, 64])
@pytest.mark.parametrize("lead", [30, 100, 124, 127, 130, 135])
def test_a_dominant_key_gives_its_value_on_both_sides_of_overflow(way, size, lead):
    scores = torch.zeros(70)
    scores[-1] = lead
    q, k, v, lengths = with_scores(scores, size, BF16)
    assert torch.equal(way(q, k, v, lengths)[0], v[-1:].expand_as(v))


@pytest.mark.parametrize("way", [public, packed])
@pytest.mark.parametrize("magnitude", [1e-30, 1e30])
def test_values_at_the_ends_of_the_range(way, magnitude):
    q, k, v, lengths = with_scores(torch.linspace(0, 90, 100), 72, BF16)
    q[:50, 0, 0] = -8.0  # these rows' weights stay near 2^-60, and the others' reach 2^20
    assert_close(*way(q, k, v * magnitude, lengths)[:2])


def test_a_reference_too_large_to_round_well_is_redone():
    out, exact, redone = packed(*with_scores(torch.full((70,), 2.9e5), 72, BF16))
    assert redone > 0
    assert worst_row(out, exact) < 0.05  # fp32 holds such scores to 0.03


@pytest.mark.parametrize("way", [public, packed])
@pytest.mark.parametrize("length", [20, 150])
def test_a_segment_is_bit_identical_beside_any_neighbour(way, length):
    own = draw([length])
    alone, _, _ = way(*own, [length])
    poison = torch.full((37, 1, 72), torch.nan, dtype=BF16, device=DEVICE)
    among, _, redone = way(*(torch.cat([poison, x, poison]) for x in own), [37, length, 37])
    assert same_bits(among[37:-37], alone)
    assert redone == 2 * -(-37 // portable_tile(poison).rows)  # the neighbours' tiles alone


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("size", [72, 64])
def test_error_is_near_pytorchs_own_on_sharp_scores(dtype, size):
    lengths = [200]
    q, k, v = draw(lengths, 1, size, dtype)
    q *= 6
    exact = softmax_attention(q, k, v, lengths)
    ours, theirs = (
        fusedvit.varlen_attention(q, k, v, cu_seqlens_of(lengths), 200, name) for name in ("triton", "torch")
    )
    assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_any_layout_gives_the_same_result(backend):
    lengths = [9, 0, 30]
    q, k, v = draw(lengths, 2)
    expected = fusedvit.varlen_attention(
        q.contiguous(), k.contiguous(), v.contiguous(), cu_seqlens_of(lengths), 30, backend
    )
    assert_close(expected, softmax_attention(q, k, v, lengths))
    unaligned = torch.empty(q.numel() + 1, dtype=BF16, device=DEVICE)[1:].view(q.shape).copy_(q)
    channels_apart, heads_first = k.permute(2, 0, 1).contiguous().permute(1, 2, 0), v.transpose(0, 1).contiguous()
    cu_seqlens = cu_seqlens_of(lengths).to(DEVICE, torch.int64)
    out = fusedvit.varlen_attention(unaligned, channels_apart, heads_first.transpose(0, 1), cu_seqlens, 30, backend)
    assert_close(out, softmax_attention(q, k, v, lengths))


def test_wrong_cu_seqlens_on_the_device_stay_inside_the_tensors():
    work = schedule.work_list(torch.tensor([-500, 90, 40, 9000], dtype=torch.int32, device=DEVICE), 100, 16)
    start, length = work.entries.view(-1, 4)[: work.header[2], :2].T
    assert ((start >= 0) & (length >= 0) & (start + length <= 100)).all()


def test_gradients_arrive_whatever_the_backend():
    q, k, v = (x.clone().requires_grad_() for x in draw([6, 3], dtype=torch.float32))
    out = fusedvit.varlen_attention(q, k, v, cu_seqlens_of([6, 3]), 6, "triton")
    expected = torch.autograd.grad(softmax_attention(q, k, v, [6, 3]).square().sum(), (q, k, v))
    torch.testing.assert_close(torch.autograd.grad(out.square().sum(), (q, k, v)), expected, rtol=1e-4, atol=1e-4)


def test_no_tokens():
    empty = torch.empty(0, 2, 72, device=DEVICE)
    assert fusedvit.varlen_attention(empty, empty, empty, cu_seqlens_of([]), 0, "triton").shape == (0, 2, 72)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens": torch.tensor([0, 9])}, "rise from 0 to the 8 tokens"),
        ({"cu_seqlens": torch.tensor([0, 6, 4, 8])}, "rise from 0"),
        ({"cu_seqlens": torch.tensor([0.0, 8.0])}, "int32 or int64"),
        ({"cu_seqlens": [0, 8]}, "torch tensors"),
        ({"max_seqlen": 7}, "a segment has 8"),
        ({"k": torch.zeros(8, 1, 16)}, "all alike"),
        ({"backend": "cuda"}, "backend must be one of"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(change, message):
    x = torch.zeros(8, 2, 16, device=DEVICE)
    arguments = {"q": x, "k": x, "v": x, "cu_seqlens": cu_seqlens_of([8]), "max_seqlen": 8, "backend": "triton"}
    with launches() as names, pytest.raises(fusedvit.InputError, match=message):
        fusedvit.varlen_attention(**arguments | change)
    assert not names


@pytest.mark.gpu
def test_long_segments_repeat_bit_for_bit():
    lengths = [4096, 880, 15376]
    q, k, v = (x.contiguous() for x in draw(lengths, 2))
    cu_seqlens = cu_seqlens_of(lengths).cuda()
    first = fusedvit.varlen_attention(q, k, v, cu_seqlens, 15376, "triton")
    assert_close(first, softmax_attention(q, k, v, lengths))
    assert all(same_bits(fusedvit.varlen_attention(q, k, v, cu_seqlens, 15376, "triton"), first) for _ in range(200))
