"""This tower in models and classes that are called something else, and other towers that look like it."""

import json

import pytest
import torch
from torch import nn

import fusedvit
from fusedvit import CheckpointError
from fusedvit.vit.synthetic import randomize
from tests.hosts.models import IMAGE_GRID, VISION, make_model, tower_of
from tests.loader.checkpoints import CONFIG, assert_holds, prefixed, refusal, tower_weights, write
from tests.support import DEVICE, launches, random_pixels, stock_embeds, worst_row

transformers = pytest.importorskip("transformers")
PIXELS, GRID = random_pixels(IMAGE_GRID), torch.tensor(IMAGE_GRID, device=DEVICE)


def test_a_retrieval_model_as_transformers_saves_it_loads_and_is_accelerated(tmp_path):
    class ColConfig(transformers.Qwen3VLConfig):
        model_type = "colqwen3"

    class Col(transformers.PreTrainedModel):
        config_class = ColConfig

        def __init__(self, config):
            super().__init__(config)
            self.vlm, self.projection = make_model(), nn.Linear(4, 4)

    model = Col(ColConfig(vision_config=VISION.to_dict()))
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "colqwen3"
    expected = stock_embeds(tower_of(model), PIXELS, GRID)
    assert worst_row(fusedvit.load(tmp_path, dtype="float32")(PIXELS, GRID).concatenated(), expected) < 5e-5
    assert tower_of(fusedvit.accelerate(model, "triton")).backend == "triton"


def named(model_type, **more):
    return CONFIG.to_dict() | {"model_type": model_type} | more


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "ops_colqwen3", "vision_config": named("qwen3_vl", image_size=768)},
        {"model_type": "retriever", "vlm_config": {"model_type": "qwen3_vl", "vision_config": CONFIG.to_dict()}},
        {"model_type": "retriever", "vision_config": named("retriever_vision", initializer_range=0.02)},
        {"model_type": "retriever", "vision_config": CONFIG.to_dict()},
    ],
    ids=["the tower's name", "a nested model", "its settings", "no name"],
)
def test_load_goes_by_the_towers_own_config(tmp_path, config):
    assert_holds(fusedvit.load(write(tmp_path, prefixed(tower_weights()), config), dtype="float32"), tower_weights())


@pytest.mark.parametrize(
    ("section", "extra", "cause"),
    [
        (named("other", window_size=112), {}, "its config has 'window_size'"),
        ({"model_type": "siglip", "hidden_size": 32}, {}, "'retriever' has a different vision tower"),
        (
            named("qwen3_vl"),
            {"blocks.0.attn.gate.weight": torch.ones(2)},
            "unexpected: model.visual.blocks.0.attn.gate",
        ),
    ],
    ids=["a setting", "another model", "a tensor"],
)
def test_load_refuses_a_different_tower(tmp_path, section, extra, cause):
    config = {"model_type": "retriever", "vision_config": section}
    assert cause in refusal(write(tmp_path, prefixed(tower_weights() | extra), config))


class Own(transformers.Qwen3VLVisionModel):
    """As rtp-llm's Qwen3.5 tower: its own class and config, no taps, and one output type on every transformers."""

    def forward(self, hidden_states, grid_thw, **kwargs):
        states = []
        with self.merger.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])):
            output = super().forward(hidden_states, grid_thw, **kwargs)
        merged = output[0] if isinstance(output, tuple) else output.pooler_output
        return transformers.modeling_outputs.BaseModelOutputWithPooling(states[0], merged)


def build(kind, model_type="qwen3_5_moe", taps=()):
    config = type("Config", (kind.config_class,), {"model_type": model_type})
    tower = kind(config(**VISION.to_dict() | {"deepstack_visual_indexes": list(taps)}))
    randomize(tower)
    return tower.to(DEVICE).requires_grad_(False)


@pytest.mark.parametrize(
    "make",
    [lambda: build(Own), lambda: build(type("Copy", Own.__bases__, {}), "retriever_vision", [0])],
    ids=["own output", "own name"],
)
def test_a_class_from_elsewhere_is_accelerated_and_keeps_its_output(make):
    tower = make()
    expected, seed = tower(PIXELS, grid_thw=GRID), torch.get_rng_state()
    with torch.inference_mode(), launches() as kernels:
        actual = fusedvit.accelerate(tower, "triton", graphs=False)(PIXELS, grid_thw=GRID)
    assert kernels
    assert torch.equal(torch.get_rng_state(), seed)
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-5)


CHANGES = {
    "other results": lambda tower: setattr(tower.merger, "act_fn", nn.GELU("tanh")),
    "gives other results": lambda tower: setattr(tower.blocks[1].attn, "scaling", 1.0),
    "unexpected: blocks.0.attn.gate": lambda tower: setattr(tower.blocks[0].attn, "gate", nn.Linear(1, 1)),
    "it has no merger.norm": lambda tower: setattr(tower.merger, "norm", nn.Identity()),
    "not one of PyTorch's plain": lambda tower: setattr(tower.pos_embed, "__class__", type("E", (nn.Embedding,), {})),
    "fails on the CPU": lambda tower: setattr(tower.merger, "act_fn", nn.Flatten(0)),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_a_class_that_computes_something_else_is_refused(cause):
    class Changed(Own):
        def __init__(self, config):
            super().__init__(config)
            CHANGES[cause](self)

    tower = build(Changed)
    with pytest.raises(CheckpointError, match=f"Changed: .*{cause}"):
        fusedvit.accelerate(tower)
    assert type(tower) is Changed
