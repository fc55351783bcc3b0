"""Embeddings drive a transformers model exactly as pixels do."""

import copy
import dataclasses
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from packaging.version import Version

import fusedvit
from fusedvit import InputError, inputs_for_transformers
from tests.generation.support import needs_recent_transformers
from tests.hosts.models import make_model, save_model, tower_of
from tests.support import DEVICE, worst_row

transformers = pytest.importorskip("transformers")

IMAGE, VIDEO = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
RANDOM = np.random.default_rng(0)
PICTURES = [RANDOM.integers(0, 256, (*size, 3), np.uint8) for size in [(64, 96), (128, 32), (32, 64)]]
CLIPS = [RANDOM.integers(0, 256, (*size, 3), np.uint8) for size in [(6, 32, 64), (3, 64, 32)]]
CASES = {
    "one image": (f"{IMAGE}What is it?", 1, 0),
    "three images": (f"Is {IMAGE} like {IMAGE}{IMAGE}?", 3, 0),
    "two videos": (f"{VIDEO} then {VIDEO}?", 0, 2),
    "mixed": (f"{IMAGE} in {VIDEO} or {IMAGE}?", 2, 1),
    "batch": ([f"{IMAGE}{IMAGE}Which?", "No picture.", f"{VIDEO} and {IMAGE}", "A bare <|video_pad|>"], 3, 2),
    "text": ("No picture.", 0, 0),
}
SCORED = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def make_host(folder, family):
    save_model(folder, family)
    model = getattr(transformers, f"{family}ForConditionalGeneration").from_pretrained(folder).to(DEVICE)
    processor = transformers.Qwen3VLProcessor.from_pretrained(folder)
    encoder = fusedvit.load(folder, dtype=torch.float32)
    images = [encoder.encode(images=[picture]) for picture in PICTURES]
    videos = [encoder.encode(videos=[clip]) for clip in CLIPS]
    return SimpleNamespace(model=model.requires_grad_(False), processor=processor, images=images, videos=videos)


@pytest.fixture(scope="module", params=["Qwen3VL", "Qwen3_5"])
def host(request, tmp_path_factory):
    needs_recent_transformers()
    return make_host(tmp_path_factory.mktemp("model"), request.param)


def from_pixels(host, text, images, videos):
    metadata = [{"total_num_frames": len(clip), "fps": 2, "frames_indices": list(range(len(clip)))} for clip in CLIPS]
    media = {"images": PICTURES[:images]} if images else {}
    if videos:
        media |= {"videos": CLIPS[:videos], "video_metadata": metadata[:videos], "do_sample_frames": False}
    return host.processor(text=text, **media, padding=True, padding_side="left", return_tensors="pt").to(DEVICE)


def from_embeddings(host, text, images, videos):
    return inputs_for_transformers(host.model, host.processor, text, host.images[:images], host.videos[:videos])


def with_stock_bits(host, stock):
    """The host with the values of transformers' own tower in our outputs, since its random layers magnify rounding."""
    twin = copy.copy(host)
    for kind, pixels in [("image", "pixel_values"), ("video", "pixel_values_videos")]:
        if pixels in stock:
            grid = stock[f"{kind}_grid_thw"]
            ours = fusedvit.VisionOutput.join(getattr(host, f"{kind}s")[: len(grid)])
            theirs = tower_of(host.model)(stock[pixels], grid)
            embeds = torch.cat([theirs.pooler_output, *theirs.get("deepstack_features", [])], dim=1)
            assert worst_row(ours.embeds, embeds) < 1e-5
            setattr(twin, f"{kind}s", dataclasses.replace(ours, embeds=embeds).split())
    return twin


def assert_same_logits(host, case):
    stock = from_pixels(host, *case)
    expected = host.model(**stock).logits, host.model.generate(**stock, **SCORED).logits
    host = with_stock_bits(host, stock)
    with tower_of(host.model).register_forward_pre_hook(lambda *_: pytest.fail("the tower ran")):
        inputs = from_embeddings(host, *case)
        actual = host.model(**inputs).logits, host.model.generate(**inputs, **SCORED).logits
    assert torch.equal(inputs.input_ids, stock.input_ids)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_logits_equal_those_from_pixels(case, host):
    assert_same_logits(host, case)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["Qwen3VLMoe", "Qwen3_5Moe", "Qwen4", "Qwen4Moe", "Qwen4Exp", "Cosmos3Omni", "CohereCompass"]
)
def test_the_other_families_agree_too(family, tmp_path):
    needs_recent_transformers()
    assert_same_logits(make_host(tmp_path, family), CASES["batch"])


def test_each_beam_sees_its_own_prompts_images_however_often_the_inputs_are_used(host):
    greedy = host.model.generate(**from_pixels(host, *CASES["batch"]), **SCORED).logits[0]
    inputs = pickle.loads(pickle.dumps(from_embeddings(host, *CASES["batch"]))).to(host.model.device)
    for _ in range(2):
        beams = host.model.generate(**inputs, **SCORED, num_beams=3, num_return_sequences=2).logits[0]
        assert worst_row(beams, greedy.repeat_interleave(3, dim=0)) < 1e-4


def test_stored_joined_and_nested_outputs_in_another_dtype_give_the_same(host, tmp_path):
    fusedvit.write_embeddings(tmp_path / "two", fusedvit.VisionOutput.join(host.images[:2]).to(torch.float64))
    fusedvit.write_embeddings(tmp_path / "videos", fusedvit.VisionOutput.join(host.videos))
    images = [[fusedvit.read_embeddings(tmp_path / "two")], [], iter(host.images[2:]), None]
    videos = fusedvit.read_embeddings(tmp_path / "videos")
    inputs = inputs_for_transformers(host.model, host.processor, CASES["batch"][0], images=images, videos=videos)
    assert torch.equal(host.model(**inputs).logits, host.model(**from_embeddings(host, *CASES["batch"])).logits)


def test_a_model_with_lora_on_its_language_model_is_served(tmp_path):
    needs_recent_transformers()
    peft = pytest.importorskip("peft")
    host = make_host(tmp_path, "Qwen3VL")
    host.model = peft.get_peft_model(host.model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    assert_same_logits(host, CASES["mixed"])


def test_what_would_give_a_wrong_answer_is_refused(host):
    image, video = host.images[0], host.videos[0]
    wider = dataclasses.replace(image, embeds=image.embeds.repeat(1, 2), taps=2 * image.taps + 1)
    made_by = [dataclasses.replace(image, metadata={"weights": name, "model": name}) for name in ("one", "other")]
    for text, arguments, cause in [
        (IMAGE, {"images": [image, image]}, "the text has 1 of <|image_pad|>, but images has 2 items"),
        (VIDEO, {}, "the text has 1 of <|video_pad|>, but videos has 0 items"),
        (IMAGE * 2, {"images": [image, wider]}, "item 1 of images is from another model"),
        (IMAGE * 2, {"images": made_by}, "by one, and None by other"),
        (IMAGE, {"images": video}, "item 0 of images is a video"),
        (VIDEO, {"videos": dataclasses.replace(video, timestamps=None)}, "needs 3 timestamps"),
        (IMAGE, {"images": ["page.safetensors"]}, "from encode or read_embeddings, not a str"),
        (IMAGE, {"images": image.embeds}, "not a Tensor"),
        (IMAGE, {"images": image, "truncation": True, "max_length": 4}, "it was truncated"),
        ([{"role": "user", "content": "Hello"}], {}, "apply_chat_template"),
    ]:
        with pytest.raises(InputError) as caught:
            inputs_for_transformers(host.model, host.processor, text, **arguments)
        assert cause in str(caught.value)


def test_a_model_or_processor_that_cannot_take_embeddings_is_refused(host):
    for model, processor, cause in [
        (host.processor, host.model, "model must be a transformers model"),
        (host.model, host.processor.tokenizer, "processor must be the model's"),
        (tower_of(host.model), host.processor, "does not take embeddings"),
        (make_model("Qwen3OmniMoeThinker"), host.processor, "does not take embeddings"),
    ]:
        with pytest.raises(InputError, match=cause):
            inputs_for_transformers(model, processor, IMAGE, host.images[0])


def test_an_old_transformers_is_told_which_it_needs(monkeypatch):
    model = make_model()
    if Version(transformers.__version__) >= Version("5.18"):
        monkeypatch.setattr("transformers.__version__", "5.17.0")
    with pytest.raises(fusedvit.BackendError, match=r"needs transformers 5\.19 or later"):
        inputs_for_transformers(model, None, "Hello")
