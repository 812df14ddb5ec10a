"""Downloads, against a hub of our own on loopback."""

import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from tests.helpers import python, save_config

pytestmark = pytest.mark.slow  # the hub's client reads its address once, so each use is a process
COMMIT = "c" * 40


@pytest.fixture
def hub(stand_in, tmp_path):
    """Serves `us/model`, with the spare forms of weights that real repositories have."""
    folder = shutil.copytree(stand_in("sd15"), tmp_path / "served")
    weights = folder / "unet/diffusion_pytorch_model.safetensors"
    for spare in (".fp16.safetensors", ".non_ema.safetensors", ".bin"):
        shutil.copy(weights, weights.with_suffix(spare))
    shutil.copy(weights, folder / "v1-5-pruned.safetensors")
    (folder / "text_encoder/model.safetensors").rename(
        folder / "text_encoder/model.fp16.safetensors"
    )
    files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    state = SimpleNamespace(gated=False, user_config=[], sent=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.user_config.append(path := urlsplit(self.path).path)
            status, headers, body = 200, {"X-Repo-Commit": COMMIT}, b""
            if "/tree/" in path:
                tree = [
                    {
                        "type": "file",
                        "path": n,
                        "size": len(raw),
                        "oid": hashlib.sha1(raw).hexdigest(),
                    }
                    for n, raw in files.items()
                ]
                body = json.dumps(tree).encode()
            elif path.startswith("/api/"):
                body = json.dumps({"id": "us/model", "sha": COMMIT}).encode()
            elif state.gated:
                status = 403 if "Authorization" in self.headers else 401
                headers["X-Error-Code"] = "GatedRepo"
            else:
                body = files[name := path.partition(f"{COMMIT}/")[2]]
                headers["ETag"] = hashlib.sha1(name.encode() + body).hexdigest()
                state.sent += [name] * (self.command == "GET")
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        state.env = {k: v for k, v in os.environ.items() if not k.upper().startswith("HF_")}
        state.env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "NO_PROXY": "*",
            "no_proxy": "*",
        }
        state.env |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        yield state
        server.shutdown()


def test_a_plan_downloads_no_weights_and_training_only_those_it_reads(hub, tune, tmp_path):
    config = save_config(tune("sd15", model="us/model", preview_every=2), tmp_path / "c.json")
    python("import sys, tunebook; tunebook.plan(sys.argv[1])", config, env=hub.env)
    assert hub.sent
    assert [name for name in hub.sent if not name.endswith(".json")] == []
    python("import sys, tunebook; tunebook.fit(sys.argv[1])", config, env=hub.env)
    assert sorted(name for name in hub.sent if not name.endswith(".json")) == [
        "text_encoder/model.fp16.safetensors",
        "unet/diffusion_pytorch_model.safetensors",
        "vae/diffusion_pytorch_model.safetensors",
    ]
    hub.user_config.clear()
    python(
        "import sys, tunebook; tunebook.resume(sys.argv[1], steps=5)", tmp_path / "run", env=hub.env
    )
    assert hub.user_config == []


def test_a_run_that_would_not_fit_downloads_nothing_and_one_that_does_shows_progress(
    hub, tune, tmp_path
):
    config = tune("sd15", model="us/model", precision="bfloat16", batch_size=64, resolution=512)
    code = """
import sys, tunebook as tb
from tunebook.diffusion import memory
from tunebook.runs import status
config = tb.Config.load(sys.argv[1])
size = tb.plan(config).memory["training"] - 1
memory.available = lambda _: ("a small card", size)
try:
    tb.fit(config)
except tb.TunebookError as error:
    print(error)
write = status.write
status.write = lambda *given: (print(*given[2:3]), write(*given))
tb.fit(config.model_copy(update={"batch_size": 1, "resolution": 32, "steps": 1}))
"""
    refusal, *said = python(
        code, save_config(config, tmp_path / "c.json"), env=hub.env
    ).splitlines()
    assert "so no weights were downloaded. It would fit with micro_batch_size = 1." in refusal
    assert any(line.startswith("Downloading the unet of us/model: ") for line in said)
    assert sorted(name for name in hub.sent if not name.endswith(".json")) == [
        "text_encoder/model.fp16.safetensors",
        "unet/diffusion_pytorch_model.fp16.safetensors",
        "vae/diffusion_pytorch_model.safetensors",
    ]


@pytest.mark.parametrize(
    ("token", "advice"),
    [({}, "no token was found"), ({"HF_TOKEN": "hf_made_up"}, "your token has no access yet")],
)
def test_a_gated_model_says_what_to_do(hub, tune, tmp_path, token, advice):
    hub.gated = True
    config = save_config(tune("sd15", model="us/model"), tmp_path / "c.json")
    code = """
import sys, tunebook.cli
sys.stderr = sys.stdout
assert tunebook.cli.main(["train", sys.argv[1]]) == 1
"""
    said = python(code, config, env=hub.env | token)
    assert f"us/model: is gated, and {advice}" in said
    assert "https://huggingface.co/us/model" in said


def test_a_cache_that_another_program_filled_in_part_is_completed(hub, tune, tmp_path):
    config = save_config(tune("sd15", model="us/model"), tmp_path / "c.json")
    cached = tmp_path / "home/hub/models--us--model"
    ignored = shutil.ignore_patterns("tokenizer", "text_encoder")
    shutil.copytree(tmp_path / "served", cached / "snapshots" / COMMIT, ignore=ignored)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)
    python("import sys, tunebook; tunebook.fit(sys.argv[1])", config, env=hub.env)
    assert {name.partition("/")[0] for name in hub.sent} == {"tokenizer", "text_encoder"}
