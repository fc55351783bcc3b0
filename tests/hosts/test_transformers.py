import copy
import functools
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import fusedvit
from fusedvit import CheckpointError, InputError
from fusedvit.vit.synthetic import randomize
from tests.hosts.models import FAMILIES, IMAGE_GRID, TEXT, make_model, prompt, tower_of
from tests.support import DEVICE, launches, random_pixels, stock_embeds, worst_row

transformers = pytest.importorskip("transformers")
IS_4 = transformers.__version__.startswith("4.")
needs_5 = pytest.mark.skipif(IS_4, reason="transformers 4 has no such argument")
PIXELS, GRID = random_pixels(IMAGE_GRID), torch.tensor(IMAGE_GRID, device=DEVICE)


def accelerate(model):
    return fusedvit.accelerate(model, "triton", graphs=False)  # a replayed graph would launch nothing to count


@pytest.fixture
def stock():
    return make_model()


@pytest.fixture
def model():
    return accelerate(make_model())


def embeds(model):
    tower = tower_of(model)
    return stock_embeds(tower, PIXELS.to(tower.dtype), GRID)


def assert_fused(model, stock):
    with launches() as kernels:
        actual = embeds(model)
    assert any("attention" in name for name in kernels)
    assert worst_row(actual, embeds(stock)) < 5e-5


def assert_stock_code(model, stock, caplog, reason):
    assert torch.equal(embeds(model), embeds(stock))  # the kernels may have launched early, to no effect
    with launches() as kernels:
        assert torch.equal(embeds(model), embeds(stock))
    assert not kernels
    assert_said_once(caplog, reason)


def assert_said_once(caplog, reason):
    [message] = [record.getMessage() for record in caplog.records if record.name.startswith("fusedvit")]
    assert reason in message


def gradients(model, **inputs):
    inputs = prompt(make_model()) | inputs
    model(**inputs, labels=inputs["input_ids"]).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def with_lora(model, targets):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_gives_the_stock_tokens(family):
    model = make_model(family)
    # Cohere's model takes no video, and transformers 4 fails on an Omni prompt that has both kinds.
    inputs = prompt(model, video=family != "CohereCompass" and not (IS_4 and family == "Qwen3OmniMoeThinker"))
    settings = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**inputs, **settings)
    with launches() as kernels:
        actual = accelerate(model).generate(**inputs, **settings)
    assert kernels
    assert torch.equal(actual.sequences, expected.sequences)
    assert worst_row(torch.cat(actual.logits), torch.cat(expected.logits)) < 5e-5


@pytest.mark.parametrize("family", ["Qwen3VL", "Qwen3OmniMoeThinker", "Qwen3_5"])
@pytest.mark.parametrize("kwargs", [{}, {"return_dict": False, "use_cache": True}], ids=["plain", "tuple"])
def test_a_tower_alone_returns_what_stock_returns(family, kwargs):
    tower = tower_of(make_model(family))
    expected = tower(PIXELS, grid_thw=GRID, **kwargs)
    actual = fusedvit.accelerate(tower)(hidden_states=PIXELS, grid_thw=GRID, **kwargs)
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-5, check_stride=True)


def test_one_instance_changes_and_restore_undoes_it(stock):
    model = make_model()
    parameters, attributes, seed = dict(model.named_parameters()), set(vars(tower_of(model))), torch.get_rng_state()
    assert accelerate(accelerate(model)) is model
    assert torch.equal(torch.get_rng_state(), seed)
    assert {name: id(p) for name, p in model.named_parameters()} == {name: id(p) for name, p in parameters.items()}
    assert_fused(model, stock)
    assert fusedvit.restore(fusedvit.restore(model)) is model
    assert type(tower_of(model)) is type(tower_of(stock))
    assert set(vars(tower_of(model))) == attributes
    with launches() as kernels:
        assert torch.equal(embeds(model), embeds(stock))
    assert not kernels


def test_backend_says_what_serves_a_call_made_now(model):
    tower = tower_of(model)
    assert tower.backend == "triton"
    with tower.blocks[0].register_forward_hook(lambda *_: None):
        assert tower.backend == "stock"
    assert tower.requires_grad_().backend == "stock"
    with torch.no_grad():
        assert tower.backend == "triton"
        assert fusedvit.accelerate(tower, "torch").backend == "torch"
    assert not hasattr(fusedvit.restore(tower), "backend")


@pytest.mark.parametrize(("backend", "said"), [("triton", "on the Triton kernels"), ("torch", "on PyTorch, because")])
def test_the_choice_is_logged_once(stock, caplog, backend, said):
    caplog.set_level("INFO", "fusedvit.hosts")
    fusedvit.accelerate(stock, backend)
    for _ in range(2):
        embeds(stock)
    assert_said_once(caplog, said)


def test_save_pretrained_writes_the_stock_files(model, stock, tmp_path):
    embeds(fusedvit.accelerate(model))
    for name, saved in [("ours", model), ("stock", stock)]:
        saved.save_pretrained(tmp_path / name)
        tower_of(saved).save_pretrained(tmp_path / name / "tower")
    ours, theirs = ({p.relative_to(d): p.read_bytes() for p in d.rglob("*.*")} for d in tmp_path.iterdir())
    assert len(ours) >= 4
    assert ours == theirs


def edit_in_place(model):
    tower_of(model).pos_embed.weight.data.mul_(2)


def replace_a_layer(model):
    layer = tower_of(model).blocks[1].attn.proj = nn.Linear(32, 32, device=DEVICE).requires_grad_(False)
    randomize(layer)


@pytest.mark.parametrize(
    "change",
    [
        edit_in_place,
        replace_a_layer,
        lambda model: model.load_state_dict(make_model(seed=1).state_dict()),
        lambda model: model.load_state_dict(make_model(seed=1).state_dict(), assign=True),
    ],
    ids=["edit", "replace", "load", "assign"],
)
def test_new_weights_show_in_the_next_call(model, stock, change):
    before = embeds(model)
    change(model)
    change(stock)
    assert worst_row(embeds(stock), before) > 0.01
    assert_fused(model, stock)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_model_is_as_close_to_fp32_as_stock_is(model, stock, dtype):
    exact = embeds(model)
    with launches() as kernels:
        actual = embeds(model.to(dtype))
    assert kernels
    assert actual.dtype == dtype
    assert worst_row(actual, exact) < 1.5 * worst_row(embeds(stock.to(dtype)), exact)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["deepcopy", "pickle"])
def test_a_copy_is_accelerated_with_weights_of_its_own(model, stock, clone):
    before = embeds(model)
    twin = clone(model)
    edit_in_place(twin)
    edit_in_place(stock)
    assert_fused(twin, stock)
    assert torch.equal(embeds(model), before)


def test_a_deleted_model_is_freed_without_the_collector():
    tower = fusedvit.accelerate(tower_of(make_model()))
    embeds(nn.ModuleDict({"visual": tower}))
    weight = weakref.ref(tower.pos_embed.weight)
    gc.collect()
    gc.disable()
    try:
        del tower
        assert weight() is None
    finally:
        gc.enable()


def test_torch_compile_of_the_outer_model_keeps_the_kernels(model, stock):
    inputs = prompt(model)
    with launches() as kernels, torch.no_grad():
        actual = torch.compile(model, backend="eager")(**inputs).logits
    assert kernels
    assert worst_row(actual[0], stock(**inputs).logits[0]) < 5e-5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_a_trace_records_stock_code(model, stock):
    traced = torch.jit.trace(lambda pixels: stock_embeds(tower_of(model), pixels, GRID), PIXELS, check_trace=False)
    assert worst_row(traced(-PIXELS), stock_embeds(tower_of(stock), -PIXELS, GRID)) < 5e-5


def test_lora_on_the_language_model_keeps_the_kernels(model, stock):
    for each in (model, stock):
        each.gradient_checkpointing_enable()
        each.enable_input_require_grads()
    expected = gradients(with_lora(stock, ["q_proj", "v_proj"]).train())
    with launches() as kernels:
        actual = gradients(with_lora(model, ["q_proj", "v_proj"]).train())
    assert kernels
    assert all(gradient.any() for gradient in actual.values())
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_lora_on_the_tower_runs_stock_code_until_it_is_merged(model, stock, caplog):
    base = embeds(model)
    model, stock = with_lora(model, ["attn.qkv"]), with_lora(stock, ["attn.qkv"])
    assert worst_row(embeds(stock), base) > 0.01
    with torch.no_grad():
        assert_stock_code(model, stock, caplog, "blocks.0.attn.qkv is peft.")
    actual = gradients(model)
    assert all(gradient.any() for gradient in actual.values())
    torch.testing.assert_close(actual, gradients(stock))
    assert_fused(model.merge_and_unload(), stock.merge_and_unload())


def test_a_model_that_already_has_lora_can_be_accelerated(stock):
    model = accelerate(with_lora(make_model(), ["attn.qkv"]))
    assert_fused(model.merge_and_unload(), with_lora(stock, ["attn.qkv"]).merge_and_unload())


def test_fine_tuning_gets_stock_gradients_and_evaluation_gets_the_kernels(model, stock, caplog):
    torch.testing.assert_close(gradients(model.requires_grad_()), gradients(stock.requires_grad_()))
    assert_said_once(caplog, "gradients are needed")
    with torch.no_grad():
        assert_fused(model, stock)


def test_gradients_reach_the_pixels(model, stock):
    ours, theirs = PIXELS.clone().requires_grad_(), PIXELS.clone().requires_grad_()
    gradients(model, pixel_values=ours)
    gradients(stock, pixel_values=theirs)
    assert theirs.grad.any()
    torch.testing.assert_close(ours.grad, theirs.grad)


ALTERATIONS = {
    "blocks.0 has a hook": lambda t: t.blocks[0].register_forward_hook(lambda _, __, out: out * 2),
    "merger.norm has a hook": lambda t: t.merger.norm.register_forward_pre_hook(lambda _, args: args[0].flip(0)),
    "blocks.1.mlp has a hook or its own forward": lambda t: setattr(t.blocks[1].mlp, "forward", torch.sin),
    "blocks.0.mlp.act_fn is torch": lambda t: setattr(t.blocks[0].mlp, "act_fn", nn.GELU()),
    "eps=0.1": lambda t: setattr(t.merger, "norm", nn.LayerNorm(32, eps=0.1, device=DEVICE)),
    "blocks.1 is missing": lambda t: t.blocks.pop(1),
    "deepstack_visual_indexes was changed": lambda t: setattr(t, "deepstack_visual_indexes", [1]),
}


@pytest.mark.parametrize("reason", ALTERATIONS)
def test_an_altered_tower_runs_stock_code(stock, caplog, reason):
    model = fusedvit.accelerate(make_model())
    before = embeds(model)
    for each in (model, stock):
        ALTERATIONS[reason](tower_of(each))
    assert worst_row(embeds(stock), before) > 1e-4
    assert_stock_code(model, stock, caplog, reason)


def test_a_forward_patched_beforehand_stays_and_is_reported(stock, caplog):
    model = make_model()
    tower_of(model).forward = functools.partial(tower_of(model).forward)
    assert_stock_code(accelerate(model), stock, caplog, "forward was replaced")


def test_the_kernels_return_when_a_hook_is_removed(model, stock):
    with tower_of(model).blocks[0].register_forward_hook(lambda _, __, out: out * 2):
        embeds(model)
    assert_fused(model, stock)


def test_autocast_to_another_dtype_runs_stock_code(model, stock, caplog):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_stock_code(model, stock, caplog, "autocast")


@pytest.mark.parametrize("first", [True, False], ids=["accelerated first", "offloaded first"])
def test_offloading_runs_stock_code(stock, caplog, first):
    model = accelerate(make_model()) if first else make_model()
    pytest.importorskip("accelerate").cpu_offload(tower_of(model).blocks[1], DEVICE)
    assert_stock_code(model if first else accelerate(model), stock, caplog, "has a hook or its own forward")


@pytest.mark.parametrize("first", [True, False], ids=["accelerated first", "dispatched first"])
def test_the_hooks_of_a_device_map_keep_the_kernels(stock, first):
    dispatch = pytest.importorskip("accelerate").dispatch_model
    model = accelerate(make_model()) if first else make_model()
    dispatch(model, dict.fromkeys(["model.visual", "model.language_model", "lm_head"], DEVICE), force_hooks=True)
    assert "forward" in vars(tower_of(model).blocks[0].attn.qkv)
    assert_fused(model if first else accelerate(model), stock)
    assert torch.equal(embeds(fusedvit.restore(model)), embeds(stock))


@needs_5
def test_hidden_states_come_from_stock_code_for_that_call_only(model, stock, caplog):
    actual, expected = (tower_of(m)(PIXELS, GRID, output_hidden_states=True).hidden_states for m in (model, stock))
    assert len(actual) == 3
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert_said_once(caplog, "output_hidden_states is set")
    assert_fused(model, stock)


@needs_5
def test_precomputed_segments_are_honoured(model, stock):
    bounds = torch.tensor([0, 8, 28], dtype=torch.int32, device=DEVICE)
    actual, expected = (tower_of(m)(PIXELS, GRID, cu_seqlens=bounds).pooler_output for m in (model, stock))
    assert torch.equal(actual, expected)


def test_a_replica_for_data_parallel_uses_its_own_layers(model, caplog):
    replica = tower_of(model)._replicate_for_data_parallel()
    replica._modules.update(tower_of(other := make_model(seed=1))._modules)
    assert torch.equal(stock_embeds(replica, PIXELS, GRID), embeds(other))
    assert_said_once(caplog, "DataParallel")


def test_a_model_without_such_a_tower_is_told_so():
    with pytest.raises(CheckpointError, match="'qwen3_vl_text' is text-only"):
        fusedvit.accelerate(make_model().model.language_model)
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}
    with pytest.raises(CheckpointError, match=r"'qwen2_vl' has a different vision tower.*qwen3_vl"):
        fusedvit.accelerate(
            transformers.Qwen2VLModel(transformers.Qwen2VLConfig(text_config=TEXT, vision_config=vision))
        )
    with pytest.raises(CheckpointError, match="Linear has no vision tower"):
        fusedvit.accelerate(nn.Linear(1, 1))
    with pytest.raises(InputError, match="not a str"):
        fusedvit.accelerate("Qwen/Qwen3-VL-2B-Instruct")


def test_a_bad_option_leaves_the_model_as_it_was(stock):
    kind = type(tower_of(stock))
    with pytest.raises(InputError, match="backend must be one of"):
        fusedvit.accelerate(stock, "cuda")
    assert type(tower_of(stock)) is kind


def test_no_host_is_imported_with_its_adapter():
    code = "import sys, fusedvit.hosts.vllm, fusedvit.hosts.sglang, fusedvit.hosts.rtp_llm; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "fusedvit.hosts.transformers" in imported
    assert not {"transformers", "vllm", "sglang"} & set(imported)


def test_the_first_call_binds_the_weights_once(monkeypatch):
    from fusedvit.vit.runtime import Runtime

    bound, bind = [], Runtime._bind
    monkeypatch.setattr(Runtime, "_bind", lambda *given: bound.append(1) or bind(*given))
    model = fusedvit.accelerate(make_model(), "triton")
    for _ in range(2):
        embeds(model)
    assert len(bound) == 1
