"""The real client against a small Hub on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from reprise.models.hub import open_model
from tests.support import SMALL

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    """Has one model, team/gated, for the holder of one token."""

    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        self.server.asked.append(path)
        if "team/gated" not in path:
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif self.headers["Authorization"] != "Bearer hf_right":
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        elif "/v9" in path:
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif "/resolve/" in path:
            content = files[path.rpartition("/")[2]]
            self.reply(200, {"X-Repo-Commit": COMMIT, "ETag": digest(content)}, content)
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": digest(content)}
                for name, content in files.items()
            ]
            self.reply(200, {}, json.dumps(tree).encode())
        else:
            siblings = [{"rfilename": name} for name in files]
            info = {"id": "team/gated", "sha": COMMIT, "siblings": siblings}
            self.reply(200, {}, json.dumps(info).encode())

    do_HEAD = do_GET

    def reply(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(babbler, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in babbler.iterdir()}
        server.files["pytorch_model.bin"] = b"The same weights again."
        server.asked = []

        def load(name, token="", revision=None):
            """What a new process says as it loads the model."""
            settings = {key: value for key, value in os.environ.items() if "HF_" not in key} | {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(tmp_path),
                "HF_TOKEN": token,
                "HF_HUB_DISABLE_TELEMETRY": "1",
            }
            code = f"import reprise; reprise.LLM({name!r}, revision={revision!r}); print('Loaded')"
            done = subprocess.run(
                [sys.executable, "-c", code], env=settings, capture_output=True, text=True
            )
            return done.stdout or done.stderr.splitlines()[-1]

        server.load = load
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_model_is_downloaded_once_and_then_starts_offline(hub):
    assert hub.load("team/gated", "hf_right") == "Loaded\n"
    assert not any(path.endswith(".bin") for path in hub.asked)
    hub.asked.clear()
    assert hub.load("team/gated") == "Loaded\n"
    assert hub.asked == []


def test_errors_say_what_to_do(hub):
    assert "Ask for access at https://huggingface.co/team/gated" in hub.load("team/gated")
    assert "Check the name" in hub.load("team/missing")
    assert "Check --revision" in hub.load("team/gated", "hf_right", "v9")
    assert "not a folder" in hub.load("./missing")


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    assert "mamba" in hub.load("team/gated", "hf_right")
    assert not any(path.endswith(".safetensors") for path in hub.asked)


def test_a_download_goes_by_its_name_and_a_folder_by_its_path(small, tmp_path):
    assert (open_model(str(small)).name, open_model(str(tmp_path)).name) == (SMALL, str(tmp_path))
