"""Downloads from a server that stands in for the Hugging Face Hub."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.evaluate.made_tasks import write_task_data
from tests.train.tiny import write_tiny_model

COMMIT = "1" * 40


@pytest.fixture
def hub(tmp_path):
    """The environment of a hub that drops each connection in which it sends weights."""
    files = {file.name: file.read_bytes() for file in write_tiny_model(tmp_path / "model").iterdir()}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            name = path.rpartition("/")[2]
            if "/tree/" in path:
                listed = [
                    {"type": "file", "path": n, "size": len(b), "oid": COMMIT} for n, b in files.items()
                ]
                body = json.dumps(listed if name in ("main", COMMIT) else []).encode()
            elif path.startswith("/api/"):
                listed = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "lab/model", "sha": COMMIT, "siblings": listed}).encode()
            else:
                body = files.get(name)
            self.send_response(404 if body is None else 200)
            headers = {
                "X-Repo-Commit": COMMIT,
                "ETag": name.encode().hex(),
                "Content-Length": len(body or b""),
            }
            for key, value in (headers | ({"X-Error-Code": "EntryNotFound"} if body is None else {})).items():
                self.send_header(key, value)
            self.end_headers()
            return b"" if name.endswith(".safetensors") else body or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        yield {**os.environ, **own, "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        server.shutdown()


@pytest.mark.parametrize("command", ["eval", "study"])
def test_a_dropped_connection_ends_in_one_line(command, hub, cli, tmp_path):
    (tmp_path / "study.yaml").write_text("{model: lab/model, synthetic_papers: 50, build: {pairs: 4}}")
    arguments = {
        "eval": ["lab/model", "--tasks=medmcqa", "--task-data", write_task_data(tmp_path / "tasks")],
        "study": [tmp_path / "study.yaml", "eval.tasks=heldout_pairs"],
    }
    said = cli(command, *arguments[command], "-o", tmp_path / "out", fails=True, env=hub).stderr
    assert "lab/model: the download from the Hugging Face Hub broke off" in said.splitlines()[-1]


@pytest.mark.parametrize("quiet_seconds, shown", [(600, False), (0, True)])
def test_only_a_download_that_takes_a_while_shows_a_bar(quiet_seconds, shown, hub):
    code = f"""from cite_megatron import hub
hub._QUIET_SECONDS = {quiet_seconds}
assert (hub.fetch_model("lab/model", ["config.json"]) / "config.json").is_file()"""
    as_on_a_terminal = {"TQDM_POSITION": "-1", "HF_HUB_DISABLE_PROGRESS_BARS": "0"}
    ran = subprocess.run([sys.executable, "-c", code], env=hub | as_on_a_terminal, capture_output=True)
    assert ran.returncode == 0, ran.stderr
    assert (b"Fetching" in ran.stderr or b"Download" in ran.stderr) == shown
