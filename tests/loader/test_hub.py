"""Hub ids, through the real huggingface_hub, against a small hub on loopback."""

import hashlib
import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants, file_download, utils
from safetensors.torch import save_file

import fusedvit
from tests.loader.checkpoints import (
    TEXT,
    assert_holds,
    lora_factors,
    model_config,
    prefixed,
    refusal,
    tower_weights,
    with_lora,
    write,
    write_lora,
    write_sharded,
)

REPO = "owner/model"
FIRST, SECOND = "1" * 40, "2" * 40
SETTINGS = "preprocessor_config.json"


class Handler(BaseHTTPRequestHandler):
    """Serves `/owner/name/resolve/revision/file` from the folder of that revision's commit."""

    def do_HEAD(self):
        hub = self.server
        if self.path.startswith(f"/api/models/{REPO}/tree/{FIRST}"):
            files = [{"type": "file", "path": path.name, "size": 1, "oid": FIRST} for path in hub.main.iterdir()]
            return self.reply(200, {}, json.dumps(files).encode())
        repo, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = hub.branches.get(revision, revision)
        path = hub.root / commit / name
        hub.requests.append(("RANGE" if self.headers["Range"] else self.command, name))
        if name in hub.dropped:
            return None
        if repo != REPO or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if not (hub.root / commit).is_dir():
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if name in hub.forbidden:
            return self.reply(403, {})
        if not path.is_file():
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = path.read_bytes()
        if self.command == "GET":
            hub.branches |= hub.pushed_meanwhile
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body)

    do_GET = do_HEAD

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.main = root, root / FIRST
        self.branches, self.pushed_meanwhile = {"main": FIRST}, {}
        self.token, self.forbidden, self.requests = None, set(), []
        self.dropped = set()

    def downloaded_weights(self):
        return [name for method, name in self.requests if method == "GET" and name.endswith(".safetensors")]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path / "hub") as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "made-up")  # so that the user's own is never read
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def go_offline(monkeypatch):
    # Before 1.0, huggingface_hub reads the switch when it makes its HTTP session.
    reset = getattr(utils, "reset_sessions", lambda: None)
    yield lambda: (monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True), reset())
    reset()


def load(**options):
    return fusedvit.load(REPO, dtype=torch.float32, **options)


def test_only_the_shards_with_tower_tensors_are_downloaded_and_only_once(hub):
    write_sharded(hub.main, prefixed(tower_weights()))
    assert_holds(load(), tower_weights())
    assert hub.downloaded_weights() == ["a.safetensors", "b.safetensors"]
    hub.requests.clear()
    assert_holds(load(), tower_weights())
    assert hub.requests == [("HEAD", "config.json")]


def test_a_single_file_loads_with_its_settings(hub):
    (write(hub.main, prefixed(tower_weights())) / SETTINGS).write_text(json.dumps({"max_pixels": 1 << 17}))
    encoder = load()
    assert_holds(encoder, tower_weights())
    assert encoder.preprocessing == fusedvit.load(hub.main).preprocessing != fusedvit.media.Preprocessing()


@pytest.mark.parametrize("revision", ["v2", SECOND])
def test_a_revision_selects_its_weights(revision, hub):
    write(hub.main, tower_weights())
    write(hub.root / SECOND, tower_weights(seed=1))
    hub.branches["v2"] = SECOND
    assert_holds(load(revision=revision), tower_weights(seed=1))


def test_a_push_during_the_download_does_not_mix_two_commits(hub):
    write_sharded(hub.main, tower_weights())
    write_sharded(hub.root / SECOND, tower_weights(seed=1))
    hub.pushed_meanwhile = {"main": SECOND}
    assert_holds(load(), tower_weights())
    assert_holds(load(), tower_weights(seed=1))


def test_the_token_opens_a_private_model(hub, monkeypatch):
    write(hub.main, tower_weights())
    hub.token = "also-made-up"
    assert "Repository Not Found" in refusal(REPO)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert_holds(load(), tower_weights())


def test_an_unknown_model_or_revision_is_named(hub):
    write(hub.main, tower_weights())
    assert "no such folder, and the hub gave no config.json" in refusal("owner/typo")
    assert "Revision Not Found" in refusal(REPO, revision="v9")


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        (tower_weights(), model_config("qwen2_vl"), "different vision tower"),
        (tower_weights(), model_config(deepstack_visual_indexes=[5]), "tap outside"),
        (tower_weights(), model_config(depth=3), "missing: blocks.2"),
        (tower_weights() | {"blocks.0.attn.proj.qweight": torch.ones(1)}, model_config(), "unsupported quantisation"),
        (TEXT, model_config("qwen3_5"), "no vision tower"),
    ],
)
def test_an_unusable_tower_is_refused_before_any_shard_is_downloaded(tensors, config, cause, hub):
    write_sharded(hub.main, tensors, config)
    assert cause in refusal(REPO)
    assert hub.downloaded_weights() == []


def test_an_fp8_tower_passes_the_check_on_names(hub):
    name = "blocks.0.attn.proj.weight"
    stored = {name: torch.ones(32, 32).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(0.5)}
    write_sharded(hub.main, tower_weights() | stored)
    assert_holds(load(), tower_weights() | {name: torch.full((32, 32), 0.5)})


def test_settings_that_fail_to_download_are_not_taken_for_absent(hub):
    write(hub.main, tower_weights())
    hub.forbidden = {SETTINGS}
    assert f"{SETTINGS} cannot be downloaded" in refusal(REPO)


@pytest.mark.parametrize("name", ["video_preprocessor_config.json", "adapter_config.json"])
def test_a_dropped_connection_is_not_taken_for_an_absent_file(name, hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between huggingface_hub's retries
    (write(hub.main, tower_weights()) / SETTINGS).write_text("{}")
    hub.dropped = {name}
    assert f"{name} cannot be downloaded" in refusal(REPO)
    hub.dropped = set()
    assert_holds(load(), tower_weights())


def test_beside_a_stale_index_only_the_shards_with_tower_tensors_are_downloaded(hub, go_offline):
    for shard in list(write_sharded(hub.main, tower_weights()).glob("*.safetensors")):
        shard.rename(shard.with_stem(f"new-{shard.stem}"))
    assert_holds(load(), tower_weights())
    assert hub.downloaded_weights() == ["new-a.safetensors", "new-b.safetensors"]
    go_offline()
    assert_holds(load(), tower_weights())


@pytest.mark.parametrize("merged_copy", [False, True])
def test_an_adapter_is_added_to_the_base_and_revision_that_it_names(merged_copy, hub, go_offline):
    write(hub.root / SECOND, tower_weights())
    hub.branches["base"] = SECOND
    write_lora(hub.main, REPO, revision="base")
    if merged_copy:  # transformers does not read it, so the adapter is not added twice
        write(hub.main, with_lora(tower_weights()))
    assert_holds(load(), with_lora(tower_weights()))
    assert hub.downloaded_weights() == ["adapter_model.safetensors", "model.safetensors"]
    go_offline()
    assert_holds(load(), with_lora(tower_weights()))


def test_a_model_whose_adapter_spares_the_tower_needs_no_base(hub, tmp_path):
    write_lora(write(hub.main, tower_weights()), tmp_path / "gone")
    save_file(lora_factors("base_model.model.lm_head"), hub.main / "adapter_model.safetensors")
    assert_holds(load(), tower_weights())


def test_offline_mode_reads_the_cache_and_sends_nothing(hub, go_offline):
    write_sharded(hub.main, tower_weights())
    load()
    go_offline()
    hub.requests.clear()
    assert_holds(load(), tower_weights())
    assert "the hub gave no config.json" in refusal(REPO, revision="v2")
    assert hub.requests == []


def test_offline_mode_names_what_the_cache_lacks(hub, go_offline, tmp_path):
    """A cache that another tool filled, which has no record of the files that the model lacks."""
    cached = tmp_path / "cache" / "models--owner--model"
    snapshot = shutil.copytree(write_sharded(hub.main, tower_weights()), cached / "snapshots" / FIRST)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(FIRST)
    go_offline()
    assert "the cache has no preprocessing settings" in refusal(REPO)
    (snapshot / SETTINGS).write_text("{}")
    assert_holds(load(), tower_weights())
    (snapshot / "b.safetensors").unlink()
    assert "the cache has no b.safetensors" in refusal(REPO)
