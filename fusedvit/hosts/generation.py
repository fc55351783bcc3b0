"""`inputs_for_transformers`: a prompt for a transformers model, with embeddings in the place of pixels."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from packaging.version import Version
from torch import nn

from fusedvit.errors import BackendError, InputError
from fusedvit.loader import vision_config
from fusedvit.vit.config import VisionConfig
from fusedvit.vit.output import VisionOutput

OLDEST = "5.19"  # models take `mm_encoder_outputs` from 5.18, which gives a prompt's images to the wrong beams
Outputs = VisionOutput | Iterable["Outputs"] | None


def inputs_for_transformers(
    model: Any,
    processor: Any,
    text: str | Sequence[str],
    images: Outputs = None,
    videos: Outputs = None,
    **tokenizer_options: Any,
) -> Any:
    """What `processor(text=, images=, videos=)` returns, but from `VisionOutput`s, so that the tower does not run.

    The items of the outputs fill the text's placeholders in order. The result is a `BatchFeature` on the model's
    device, for `model.generate(**inputs)` or `model(**inputs)`. A batch is padded on the left, as generation needs.
    """
    config = _check_host(model, processor)
    from fusedvit.hosts.model_inputs import ModelInputs, encoder_output  # imports transformers

    texts = [text] if isinstance(text, str) else text
    if not (isinstance(texts, Sequence) and texts and all(isinstance(prompt, str) for prompt in texts)):
        raise InputError("text must be a string or a list of them, as apply_chat_template(tokenize=False) gives")
    media = {"image": list(_items(images, "image")), "video": list(_items(videos, "video"))}
    for kind, items in media.items():
        _check_items(kind, items, config)
        token = getattr(processor, f"{kind}_token")
        if (places := sum(prompt.count(token) for prompt in texts)) != len(items):
            raise InputError(f"the text has {places} of {token}, but {kind}s has {len(items)} items")
    _check_one_model(media["image"] + media["video"])

    inputs = _tokenize(processor, texts, media, tokenizer_options)
    inputs["mm_encoder_outputs"] = {}
    for kind, items in media.items():
        found = int((inputs["input_ids"] == getattr(model.config, f"{kind}_token_id")).sum())
        if found != (rows := sum(len(item.embeds) for item in items)):
            raise InputError(
                f"the prompt has {found} of the model's {kind} tokens for {rows} rows of embeddings: "
                "it was truncated, or the processor is another model's"
            )
        if items:
            inputs[f"{kind}_grid_thw"] = torch.cat([item.grid_thw for item in items])
            inputs["mm_encoder_outputs"][kind] = encoder_output(items, model.device, model.dtype)
    return ModelInputs(inputs).to(model.device)


def _check_host(model: Any, processor: Any) -> VisionConfig:
    """The shape of the model's tower, if this transformers, model and processor can take its outputs."""
    if not isinstance(model, nn.Module) or not hasattr(getattr(model, "config", None), "to_dict"):
        raise InputError(f"model must be a transformers model, not a {type(model).__name__}")
    import transformers

    if Version(transformers.__version__).release < Version(OLDEST).release:
        raise BackendError(
            f"inputs_for_transformers needs transformers {OLDEST} or later, and this is {transformers.__version__}: "
            f"pip install 'transformers>={OLDEST}'"
        )
    config = vision_config(model.config.to_dict())  # type: ignore[operator, union-attr]
    # A forward that lacked one of these would swallow it in **kwargs, and answer without the images or their positions.
    cores = (module for module in model.modules() if hasattr(module, "get_rope_index"))
    needed = {"mm_encoder_outputs", "mm_token_type_ids"}
    if not any(needed <= inspect.signature(type(core).forward).parameters.keys() for core in cores):
        raise InputError(f"{type(model).__name__} does not take embeddings as Qwen3-VL and Qwen3.5 do")
    if not hasattr(processor, "replace_video_token"):
        raise InputError(f"processor must be the model's, from AutoProcessor, not a {type(processor).__name__}")
    return config


def _items(outputs: Outputs, kind: str) -> Iterator[VisionOutput]:
    if isinstance(outputs, VisionOutput):
        yield from outputs.split()
    elif isinstance(outputs, list | tuple | Iterator):
        for output in outputs:
            yield from _items(output, kind)
    elif outputs is not None:
        raise InputError(f"{kind}s takes VisionOutputs, from encode or read_embeddings, not a {type(outputs).__name__}")


def _check_items(kind: str, items: list[VisionOutput], config: VisionConfig) -> None:
    taps = len(config.deepstack_visual_indexes)
    for number, item in enumerate(items):
        name, slices = f"item {number} of {kind}s", int(item.grid_thw[0, 0])
        if (item.taps, item.embeds.shape[1]) != (taps, config.concatenated_size):
            raise InputError(
                f"{name} is from another model: it has width {item.pooler_output.shape[1]} and {item.taps} taps, "
                f"and this model takes width {config.out_hidden_size} and {taps} taps"
            )
        if kind == "image" and (item.timestamps or slices > 1):
            raise InputError(f"{name} is a video: pass it in videos")
        if kind == "video" and len(_times(item)) != slices:
            raise InputError(f"{name} needs {slices} timestamps, as encode(videos=) gives, and has {len(_times(item))}")


def _check_one_model(items: list[VisionOutput]) -> None:
    """Stored outputs say which weights made them. Two towers can have the same shape."""
    stored = [item.metadata for item in items if "weights" in item.metadata]
    makers = {about["weights"]: f"{about.get('source')} by {about.get('model')}" for about in stored}
    if len(makers) > 1:
        raise InputError(f"the embeddings were made with different weights or dtypes: {', and '.join(makers.values())}")


def _tokenize(
    processor: Any, texts: Sequence[str], media: dict[str, list[VisionOutput]], options: dict[str, Any]
) -> dict[str, Any]:
    """The processor's own steps after it has made pixels, since the prompt's form changes between its releases."""
    images = [processor.replace_image_token({"image_grid_thw": item.grid_thw}, 0) for item in media["image"]]
    videos = [processor.replace_video_token(_as_video_inputs(item, processor), 0) for item in media["video"]]
    texts, _ = processor.get_text_with_replacements(list(texts), images, videos)
    options = {"padding": len(texts) > 1, "padding_side": "left", "return_token_type_ids": False} | options
    inputs = dict(processor.tokenizer(texts, **options | {"return_tensors": "pt"}))
    inputs["mm_token_type_ids"] = torch.tensor(processor.create_mm_token_type_ids(inputs["input_ids"]))
    return inputs


def _as_video_inputs(item: VisionOutput, processor: Any) -> dict[str, Any]:
    """The processor takes a slice's time from its frames' numbers and rate. At one frame a second they are the same."""
    from transformers.video_utils import VideoMetadata

    frames = [time for time in _times(item) for _ in range(processor.video_processor.temporal_patch_size)]
    metadata = VideoMetadata(total_num_frames=len(frames), fps=1, frames_indices=frames)
    return {"video_grid_thw": item.grid_thw, "video_metadata": [metadata]}


def _times(item: VisionOutput) -> Sequence[float]:
    return (item.timestamps and item.timestamps[0]) or ()
