"""The opt-outs are set before any dependency is imported. No test runs with telemetry enabled."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from adjudge.models.local.artifacts import get_home_directory

# Aborts an import that would start telemetry, so that a regression cannot send an event.
IMPORT_GUARD = """
import os, sys
OPT_OUTS = {"onnxruntime": "ORT_DISABLE_TELEMETRY", "huggingface_hub": "HF_HUB_DISABLE_TELEMETRY"}

class ImportGuard:
    def find_spec(self, name, path, target=None):
        if name in OPT_OUTS and os.environ.get(OPT_OUTS[name]) != "1":
            raise SystemExit(f"{name} was imported without {OPT_OUTS[name]}=1")

sys.meta_path.insert(0, ImportGuard())
"""
SOCKET_GUARD = """
import sys
socket_events = []

def block_sockets(event, _):
    if event.startswith("socket."):
        socket_events.append(event)
        raise OSError(f"{event} is blocked")

sys.addaudithook(block_sockets)
"""
NO_OPT_OUTS = {"ORT_DISABLE_TELEMETRY": "", "HF_HUB_DISABLE_TELEMETRY": "0"}


@pytest.mark.parametrize(("module", "dependency"), [("inference", "onnxruntime"), ("artifacts", "huggingface_hub")])
def test_opt_out_precedes_import(run_python, module, dependency):
    script = f"{IMPORT_GUARD}\nimport adjudge.models.local.{module}, {dependency}\nprint({dependency!r} in sys.modules)"

    assert run_python(script, **NO_OPT_OUTS) == "True"


def test_child_process_inherits_opt_outs(run_python):
    child_script = f"{IMPORT_GUARD}\nprint(*(os.environ[variable] for variable in OPT_OUTS.values()))"
    script = f"import adjudge, subprocess, sys\nsubprocess.run([sys.executable, '-c', {child_script!r}], check=True)"

    assert run_python(script, **NO_OPT_OUTS) == "1 1"


def test_installed_model_opens_no_socket_and_writes_no_file(local_model, run_python, tmp_path):
    local_model.download()
    script = f"""{IMPORT_GUARD}{SOCKET_GUARD}
from frozendict import frozendict
from adjudge import LocalModel, Request
from adjudge.core.questions import ChoiceQuestion

model = LocalModel(multilingual=False)
model.download()
question = ChoiceQuestion("Which team?", frozendict(billing=None, shipping=None))
[reply] = model.answer([Request("My invoice is wrong.", {{"q": question}})])
print(reply.answers["q"].choice, socket_events, "huggingface_hub" in sys.modules)
"""
    directories = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME", "TMPDIR", "HF_HOME"], tmp_path)

    assert run_python(script, ADJUDGE_HOME=get_home_directory(), **directories, **NO_OPT_OUTS) == "billing [] False"
    assert list(tmp_path.iterdir()) == []


def test_earlier_onnxruntime_import_warns(fast_model, run_python):
    # onnxruntime is imported with its opt-out. Removing the variable afterwards simulates the late import.
    script = """
        import os, warnings
        import onnxruntime
        del os.environ["ORT_DISABLE_TELEMETRY"]
        import adjudge

        with warnings.catch_warnings(record=True) as warning_records:
            adjudge.LocalModel("local-fast", multilingual=False).warm()
        print(*(warning.message for warning in warning_records))
    """

    assert "set ORT_DISABLE_TELEMETRY=1" in run_python(script, ORT_DISABLE_TELEMETRY=1)


class HubHandler(BaseHTTPRequestHandler):
    """A Hugging Face endpoint that serves `{}` as every file."""

    def do_HEAD(self):
        self.server.requests.append((self.path, self.headers["user-agent"]))
        self.send_response(200)
        for name, value in {"Content-Length": "2", "ETag": '"abc"', "X-Repo-Commit": "a" * 40}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requests = []
        Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_download_requests_one_file_and_preserves_warning_filters(run_python, hub_server, tmp_path):
    script = f"""
import json, logging, sys, warnings
from adjudge.models.local.artifacts import download_file
from huggingface_hub import hf_hub_download

def get_settings():
    return id(warnings.filters), logging.getLogger("huggingface_hub").level

expected, observed_settings = get_settings(), set()
sys.addaudithook(lambda event, _: event == "socket.connect" and observed_settings.add(get_settings()))
download_file("owner/name", "main", "config.json")
{SOCKET_GUARD}
cached_file = download_file("owner/name", "main", "config.json")
print(json.dumps([cached_file.read_text(), socket_events, observed_settings == {{expected}}]))
"""
    variables = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub_server.server_port}",
        "NO_PROXY": "127.0.0.1",
        "HF_HOME": tmp_path,
        "HF_HUB_CACHE": tmp_path / "hub",
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_ETAG_TIMEOUT": 10**9,
        "HF_HUB_DOWNLOAD_TIMEOUT": 10**9,
        "AI_AGENT": "example",
    }

    assert json.loads(run_python(script, **variables)) == ["{}", [], True]
    assert {path for path, _ in hub_server.requests} == {"/owner/name/resolve/main/config.json"}
    assert not any("agent/" in user_agent for _, user_agent in hub_server.requests)
