"""The engines that fusedvit is timed against, each on the same weights and with its best settings."""

import contextlib
import functools
import importlib.util
import os
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench import timing
from fusedvit.errors import BackendError
from fusedvit.kernels import libraries, reference
from fusedvit.kernels.inputs import Activation
from fusedvit.loader import meta_parameters
from fusedvit.vit import plan
from fusedvit.vit.model import VisionModel
from fusedvit.vit.tower import Tower


class Run(NamedTuple):
    """An engine, ready for one input. Both calls return the features, merged output first."""

    call: Callable[[], Any]
    uncaptured: Callable[[], Any]  # a CUDA graph's memory is hidden in its pool
    note: str = ""


Engine = Callable[[Tensor, Tensor], Run]


def _plain(function: Callable[[Tensor, Tensor], Any], note: str = "") -> Engine:
    return lambda *inputs: Run(functools.partial(function, *inputs), functools.partial(function, *inputs), note)


def sharing_weights(tower: Tower, **options: Any) -> Tower:
    """A second tower on the same weights."""
    with meta_parameters():
        second = Tower(tower.config, **options).requires_grad_(False)
    second.load_state_dict(tower.state_dict(), assign=True)
    return second


def fusedvit(tower: Tower) -> Engine:
    eager = sharing_weights(tower, backend=tower.runtime.options.backend, graphs=False)

    def prepare(pixels: Tensor, grid: Tensor) -> Run:
        on_host = grid.cpu()
        return Run(lambda: [tower(pixels, on_host).embeds], lambda: [eager(pixels, on_host).embeds])

    return prepare


def stock_tower(tower: Tower, dtype: torch.dtype | None = None) -> Any:
    """transformers' tower on these weights, shared where the dtype allows. Its rotary frequencies stay in fp32."""
    from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionConfig, Qwen3VLVisionModel

    def build(**changes: int) -> Any:
        return Qwen3VLVisionModel(Qwen3VLVisionConfig(**tower.config.to_dict() | changes, attn_implementation="sdpa"))

    with meta_parameters():
        stock = build()
    weights = {name: weight.to(dtype or weight.dtype) for name, weight in tower.state_dict().items()}
    stock.load_state_dict(weights, assign=True)
    # The rotary layer's buffers are in no state dict, and its name varies by release. A one-head tower's serves.
    small = build(hidden_size=tower.config.head_size, num_heads=1, intermediate_size=1, out_hidden_size=1)
    stock._modules.update((name, layer) for name, layer in small.named_children() if list(layer.buffers()))
    return stock.to(tower.device).eval().requires_grad_(False)


def stock_features(stock: Any, pixels: Tensor, grid: Tensor) -> list[Tensor]:
    out = stock(pixels, grid_thw=grid)
    merged, deepstack = out if isinstance(out, tuple) else (out.pooler_output, out.get("deepstack_features") or [])
    return [merged, *deepstack]


def transformers_sdpa(tower: Tower) -> Engine:
    return _plain(functools.partial(stock_features, stock_tower(tower)))


def transformers_flash(tower: Tower) -> Engine:
    """Stock's own FlashAttention 2 branch. Without the `flash_attn` package, it calls torch's copy."""
    from transformers import AttentionInterface

    attend = libraries.library("flash2", tower.device, tower.dtype, tower.config.head_size)
    packaged = importlib.util.find_spec("flash_attn") is not None

    def attention(_: nn.Module, *qkv: Tensor, cu_seq_lens_q: Tensor, max_length_q: Any, **__: Any) -> tuple:
        q, k, v = (x[0].transpose(0, 1) for x in qkv)
        return attend(q, k, v, libraries.SeqLens(cu_seq_lens_q, int(max_length_q), q.device))[None], None

    if not packaged:
        AttentionInterface.register("flash_attention_2", attention)
    stock = stock_tower(tower)
    stock.config._attn_implementation_internal = "flash_attention_2"
    return _plain(functools.partial(stock_features, stock), "flash_attn" if packaged else "torch's FlashAttention 2")


def attention_library(name: str, like: Tensor, head_size: int) -> libraries.Attend:
    """As `libraries.library`, with three more that only serve as peers: cuDNN, the `fa3-fwd` build, and version 4."""
    if name == "flash4":
        varlen = importlib.import_module("flash_attn.cute.interface").flash_attn_varlen_func
        return libraries.flash(functools.partial(_flash4, varlen))
    if name == "cudnn":
        if not like.is_cuda:
            raise BackendError("cuDNN needs a CUDA GPU")
        return sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(libraries.sdpa)
    if name == "flash3" and like.is_cuda and not importlib.util.find_spec("flash_attn_interface"):
        return libraries.flash(importlib.import_module("fa3_fwd_interface").flash_attn_varlen_func)
    return libraries.library(name, like.device, like.dtype, head_size)


def _flash4(varlen: Callable, q: Tensor, k: Tensor, v: Tensor, *seqlens: Any) -> Tensor:
    names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
    out = varlen(q, k, v, **dict(zip(names, seqlens, strict=True)))
    return out[0] if isinstance(out, tuple) else out


def _add_norm(x: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x + update
    return x, F.layer_norm(x, weight.shape, weight, bias, eps)


@functools.cache
def _compiled(function: Callable) -> Callable:
    """For any number of rows. The widths stay constants."""
    torch._dynamo.config.recompile_limit = 64
    compiled = torch.compile(function)

    def call(*arguments: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Tensor):
                torch._dynamo.mark_static(argument, list(range(argument.dim() > 1, argument.dim())))
                if argument.dim() > 1:
                    torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compiled(*arguments)

    return call


class TunedOps(reference.ReferenceOps):
    """The best that libraries give. The residual is (x, what is yet to be added to it).

    GEMMs are cuBLAS, with bias and GELU in its epilogue. `torch.compile` fuses all that lies between them: the residual
    with LayerNorm, and rotary. Positions are computed beforehand, for free.
    """

    def __init__(self, model: VisionModel, batch: plan.Batch, attend: libraries.Attend) -> None:
        super().__init__(*batch, model.config.geometry, attend)
        self._table = reference.resample(model.pos_embed, self._positions).to(model.pos_embed.weight.dtype)
        self._sum = self._table

    def _normed(self, x: Any, norm: nn.LayerNorm) -> Tensor:
        self._sum, normed = _compiled(_add_norm)(*x, norm.weight, norm.bias, norm.eps)
        return normed

    def embed(self, projection: nn.Conv3d, table: nn.Embedding) -> Any:
        return self._table, self._project(projection, self._pixels.data.to(self._table.dtype))

    def norm_qkv_rope(self, x: Any, norm: nn.LayerNorm, linear: nn.Linear) -> tuple[Tensor, ...]:
        qkv = linear(self._normed(x, norm)).unflatten(1, (3, self._geometry.heads, -1))
        return *_compiled(reference.rotate)(qkv[:, :2], self._cos, self._sin).unbind(1), qkv[:, 2]

    def norm_fc1(self, x: Any, norm: nn.LayerNorm, linear: nn.Linear, activation: Activation) -> Tensor:
        normed = self._normed(x, norm)
        if normed.is_cuda and activation == "gelu_tanh":  # cuBLASLt's GELU is the tanh one
            return torch._addmm_activation(linear.bias, normed, linear.weight.T, use_gelu=True)
        return reference.ACTIVATIONS[activation](linear(normed))

    def linear_residual(self, branch: Tensor, linear: nn.Linear, x: Any) -> Any:
        return self._sum, linear(branch)

    def merge(self, x: Any, norm: nn.LayerNorm, fc1: nn.Linear, fc2: nn.Linear) -> Tensor:
        wide = (part.view(-1, len(norm.weight)) for part in x)
        normed = _compiled(_add_norm)(*wide, norm.weight, norm.bias, norm.eps)[1]
        return fc2(F.gelu(fc1(normed.view(-1, fc1.in_features))))


def tuned(tower: Tower) -> Engine:
    """`TunedOps` with the fastest attention library for each input, captured as one CUDA graph."""
    config, like = tower.config, tower.pos_embed.weight

    def prepare(pixels: Tensor, grid: Tensor) -> Run:
        batch = plan.from_patches(pixels, grid.tolist(), None, config)
        q, k, v = like.new_empty(3, len(pixels), config.num_heads, config.head_size).normal_()
        seqlens, found, calls = libraries.SeqLens.of(batch.segments.cu_seqlens, like.device), {}, {}
        for name in ("flash3", "flash4", "cudnn", "flash2") if like.is_cuda else ("sdpa",):
            with contextlib.suppress(Exception):  # the attention section says why one is missing
                found[name] = attention_library(name, like, config.head_size)
                found[name](q, k, v, seqlens)
                calls[name] = timing.Replay(functools.partial(found[name], q, k, v, seqlens))
        times = timing.interleave(calls, 3)
        best = min(times, key=lambda name: min(times[name]))
        ops = TunedOps(tower, batch, found[best])

        def call() -> list[Tensor]:
            return tower.run(ops)[1]

        call()
        return Run(timing.Replay(call), call, f"{best}, the fastest of {', '.join(times)}")

    return prepare


@functools.cache
def _vllm_config(cuda: bool) -> Any:
    """vLLM's layers want a process group. This one has one rank, on loopback."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    if not cuda:
        os.environ.update(VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="")
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel

    config = VllmConfig()
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        initialize_model_parallel(1)
    return config


def vllm(tower: Tower) -> Engine:
    settings = _vllm_config(tower.device.type == "cuda")
    from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionConfig
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.models.qwen3_vl import Qwen3_VisionTransformer
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_current_vllm_config(settings), set_default_torch_dtype(tower.dtype), tower.device:
        own = Qwen3_VisionTransformer(Qwen3VLVisionConfig(**tower.config.to_dict()))
    own.load_weights(tower.state_dict().items())
    for layer in own.modules():
        if isinstance(layer, LinearBase) and tower.device.type == "cpu":
            layer.cpu_linear = F.linear  # the wheel has no CPU kernels

    def prepare(pixels: Tensor, grid: Tensor) -> Run:
        listed = grid.tolist()
        return _plain(lambda *_: [own(pixels, listed)])(pixels, grid)

    return prepare


ENGINES: dict[str, Callable[[Tower], Engine]] = {
    "fusedvit": fusedvit,
    "transformers-sdpa": transformers_sdpa,
    "transformers-flash": transformers_flash,
    "tuned": tuned,
    "vllm": vllm,
}
