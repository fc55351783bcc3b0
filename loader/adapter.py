"""A peft adapter in a checkpoint's folder: whether it changes the tower, and which model it is added to."""

import os
import re
from typing import Any, NamedTuple

from fusedvit.errors import CheckpointError
from fusedvit.loader.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, INDEX, WEIGHTS, Folder, open_source
from fusedvit.loader.names import tower_name

PEFT_PREFIX = "base_model.model."
MERGE_IT = "Merge it with peft's merge_and_unload(), and load the saved result"

# The other initialisations (PiSSA, OLoRA, LoftQ and so on) also change the base weights, which are not saved.
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# peft turns on a variant of LoRA with a key of this form. Those not known to compute plain LoRA are refused.
VARIANT_KEY = re.compile(r"use_\w+|\w+_config|alora_invocation_tokens")
PLAIN_KEYS = re.compile(r"use_rslora|(runtime|velora|eva|corda|astra|loftq|lora_ga)_config")


class Adapter(NamedTuple):
    folder: Folder
    config: dict[str, Any]
    names: list[str]  # of its tensors for the tower: none if it changes only the language model
    base: Folder


def open_adapter(folder: Folder) -> Adapter | None:
    """The folder's adapter, if it has one. One that changes the tower by anything but plain LoRA is refused."""
    if (config := folder.read_json(ADAPTER_CONFIG)) is None:
        return None
    if names := _tower_tensors(folder):
        _check_plain(config)
    # transformers adds an adapter to the weights beside it in a folder, but on the hub to the base that it names.
    beside = not (folder.remote and names) and _has_model(folder)
    return Adapter(folder, config, names, folder if beside else _open_base(folder, config))


def _has_model(folder: Folder) -> bool:
    """Some trainers leave a config beside an adapter, without the weights."""
    return bool(folder.find(CONFIG) and (folder.find(INDEX) or folder.find(WEIGHTS) or folder.scan()))


def _tower_tensors(folder: Folder) -> list[str]:
    if not folder.find(ADAPTER_WEIGHTS):
        raise CheckpointError(
            f"{ADAPTER_CONFIG} is there, but {folder.absent(ADAPTER_WEIGHTS)}. Only safetensors weights are read. "
            f"If the adapter is merged already, remove {ADAPTER_CONFIG}"
        )
    return [name for name in folder.tensor_names(ADAPTER_WEIGHTS) if tower_name(name.removeprefix(PEFT_PREFIX))]


def _check_plain(config: dict[str, Any]) -> None:
    variants = [key for key in config if config[key] and VARIANT_KEY.fullmatch(key) and not PLAIN_KEYS.fullmatch(key)]
    if (init := config.get("init_lora_weights", True)) not in PLAIN_INITS:
        variants.append(f"init_lora_weights={init!r}")
    if (kind := config.get("peft_type")) != "LORA":
        variants = [f"peft_type={kind!r}"]
    if variants:
        raise CheckpointError(f"the adapter on the tower is not plain LoRA: it has {', '.join(variants)}. {MERGE_IT}")


def _open_base(folder: Folder, config: dict[str, Any]) -> Folder:
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not name or not isinstance(name, str):
        raise CheckpointError(f"{ADAPTER_CONFIG} names no base model: set its base_model_name_or_path")
    try:
        base = open_source(name, None if os.path.isdir(os.path.expanduser(name)) else revision)
        if not base.find(CONFIG):
            raise CheckpointError(base.absent(CONFIG))
        if not base.path.samefile(folder.path) and base.find(ADAPTER_CONFIG) and _tower_tensors(base):
            raise CheckpointError(f"it has an adapter on the tower too. {MERGE_IT}")
    except CheckpointError as error:
        raise CheckpointError(f"{ADAPTER_CONFIG} has base_model_name_or_path={name!r}: {error}") from error.__cause__
    return base
