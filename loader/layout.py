"""Which files hold the tower. Conversions often leave an index that no longer describes the files beside it."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from torch import nn

from fusedvit.errors import CheckpointError
from fusedvit.loader import fp8
from fusedvit.loader.files import INDEX, WEIGHTS, Folder
from fusedvit.loader.ledger import Ledger
from fusedvit.loader.names import tower_name

Index = dict[str, str]  # tensor -> file


def locate_tower(folder: Folder, tower: nn.Module) -> Index:
    """The file of each tensor that has a tower's name. If no choice of files fills `tower`, the one to complain of."""
    index = _choose(folder, tower)
    if not index:
        raise CheckpointError("no tensor has a vision tower's name, so the model is text-only: it has no vision tower")
    return index


def _choose(folder: Folder, tower: nn.Module) -> Index:
    has_single = folder.find(WEIGHTS) is not None
    single = _tower_part(dict.fromkeys(folder.tensor_names(WEIGHTS), WEIGHTS)) if has_single else {}
    if _fills(tower, single):  # as in transformers, the single file wins over an index
        return single
    if (listed := folder.read_index()) is None:
        return single if has_single else _scan(folder, matters=tower_name)
    index = _tower_part(listed)
    if single and single.keys() != {name for name in index if index[name] == WEIGHTS}:
        return single  # the index is of an earlier save, whose shards must not fill this one's gaps
    if folder.remote and index:  # what the names alone show costs no download
        _check_names(tower, index)
    if _is_stale(folder, index):
        # A tensor in two files means two checkpoints: perhaps an old one, beside a download that is not finished.
        with suppress(CheckpointError):
            if _fills(tower, found := _tower_part(_scan(folder, matters=bool))):
                return found
    return index


def _is_stale(folder: Folder, index: Index) -> bool:
    shards = sorted(set(index.values()))
    if not all(folder.find(shard) for shard in shards):
        return True
    with suppress(CheckpointError):  # a damaged shard is reported later, with all other faults
        held = {(name, shard) for shard in shards for name in folder.tensor_names(shard)}
        return not index.items() <= held
    return False


def _scan(folder: Folder, matters: Callable[[str], object]) -> Index:
    """An index made from the files themselves. A tensor that `matters` must be in only one."""
    if not (files := folder.scan()):
        raise CheckpointError(folder.absent(f"{WEIGHTS} or {INDEX}") + ". Only safetensors weights are read")
    index: Index = {}
    for shard, names in files.items():
        for name in filter(matters, names):
            if index.setdefault(name, shard) != shard:
                raise CheckpointError(f"{name} is in two files, {index[name]} and {shard}, and no index chooses one")
    return index


def _tower_part(index: Index) -> Index:
    return {name: shard for name, shard in index.items() if tower_name(name)}


def _check_names(tower: nn.Module, names: Iterable[str]) -> None:
    ledger = Ledger(tower)
    for name in names:
        if not fp8.is_scale(name):  # only its header tells whether a scale can be used
            ledger.enter(name)
    ledger.note_missing()
    ledger.raise_faults()


def _fills(tower: nn.Module, names: Iterable[str]) -> bool:
    try:
        _check_names(tower, names)
    except CheckpointError:
        return False
    return True
