"""The table of tiles, and which family each op takes."""

import dataclasses

import pytest
import torch

from bench import launches
from fusedvit import BackendError
from fusedvit.kernels import configs
from fusedvit.kernels.configs import HopperGemm, PortableTile, Rule
from fusedvit.vit.synthetic import TOWERS


def portable_ops(config, dtype=torch.bfloat16, arch=90):
    backend = launches.absent(config, dtype, arch)
    sizes = configs.size_classes(arch)
    (ops,) = {frozenset(op for op, tile in backend.tiles(n).items() if tile.family == "portable") for n in sizes}
    return ops  # the same at every size, or an image's bits would depend on its batch


@pytest.mark.parametrize("tower", ["8b", "2b", "0.8b"])
def test_released_towers_take_the_hopper_kernels_in_bf16_on_sm_90_alone(tower):
    assert not portable_ops(TOWERS[tower])
    for dtype, arch in [(torch.float16, 90), (torch.float32, 90), (torch.bfloat16, 80), (torch.bfloat16, 100)]:
        assert portable_ops(TOWERS[tower], dtype, arch) == set(configs.OPS)


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ({"hidden_size": 1280}, {"qkv", "attention"}),
        ({"hidden_size": 864, "num_heads": 12}, {"embed", "qkv", "proj", "fc1", "fc2"}),
        ({"hidden_size": 896, "num_heads": 14}, set()),
        ({"intermediate_size": 4300}, {"fc1", "fc2"}),
        ({"out_hidden_size": 100}, {"merger_fc2"}),
    ],
)
def test_other_shapes_keep_the_portable_kernels_op_by_op(changes, kept):
    assert portable_ops(dataclasses.replace(TOWERS["8b"], **changes)) == kept


def test_a_users_rules_come_before_ours(tmp_path, monkeypatch):
    own = [Rule(["fc1"], PortableTile(64, 256, 64), [90], measured="a card"), Rule(["qkv"], HopperGemm(2, 64, 5), [90])]
    (tmp_path / "tiles.json").write_text(configs.dumps(own))
    monkeypatch.setenv("FUSEDVIT_TILES", str(tmp_path / "tiles.json"))
    assert configs.rules.__wrapped__() == own + configs.read(configs.TABLE)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"sm90": {}}', "a list of rules"),
        ('[{"ops": ["mlp_in"], "portable": {"rows": 64, "columns": 128}}]', "no op named 'mlp_in'"),
        ('[{"ops": ["proj"], "portable": {"rows": 64, "columns": 64}}]', "128 columns"),
        ('[{"ops": ["proj"], "hopper": {"consumers": 4, "consumer_rows": 64, "stages": 4}}]', "cannot run"),
        ('[{"ops": ["proj"], "hopper": {"consumers": 2, "consumer_rows": 64, "stages": 1}}]', "cannot run"),
        ('[{"ops": ["attention"], "hopper": {"consumers": 1}}]', "cannot run"),
    ],
)
def test_a_wrong_table_is_refused_with_its_cause(text, cause, tmp_path):
    (tmp_path / "tiles.json").write_text(text)
    with pytest.raises(BackendError, match=cause):
        configs.read(tmp_path / "tiles.json")
