import json
import os
import signal
import subprocess
import sys

import httpx2
import pytest

from adjudge.cli import main
from adjudge.server.http import create_listener
from tests.cli.shell import Shell
from tests.server.viewer.sample_ledger import record_run


@pytest.fixture
def anonymous_client():
    with httpx2.Client(trust_env=False) as client:
        yield client


def test_missing_token_is_rejected(viewer, anonymous_client):
    base_url = viewer.launch_url.partition("?")[0]
    for url in (
        base_url,
        f"{base_url}?token=",
        f"{base_url}?token=invälid",
        viewer.root_url,
        f"{viewer.root_url}static/viewer.css",
    ):
        response = anonymous_client.get(url)
        assert response.status_code == 403
        assert viewer.credentials.root_path not in response.text
    assert anonymous_client.get(viewer.root_url, headers={"cookie": "adjudge=invalid"}).status_code == 403


def test_cross_origin_request_is_rejected(viewer):
    hosts = ["other.example", "127.0.0.1.other.example", "localhost.other.example:80"]
    origins = ["http://other.example", "http://127.0.0.1:1", "null"]
    cookie_header = {"cookie": f"adjudge={viewer.credentials.token}"}
    for name, value in [*(("Host", host) for host in hosts), *(("Origin", origin) for origin in origins)]:
        for url in (viewer.launch_url, viewer.root_url):
            response = viewer.client.get(url, headers={name: value, **cookie_header})
            assert (response.status_code, name in response.text) == (403, True)
    tunnel_headers = {"Host": "localhost:9000", "Origin": "http://localhost:9000", **cookie_header}
    assert viewer.client.get("", headers=tunnel_headers).status_code == 200


def test_post_requires_origin(viewer):
    assert viewer.client.post("").status_code == 403
    assert viewer.client.post("", headers={"Origin": viewer.launch_url.partition("/?")[0]}).status_code == 405


def test_login_sets_path_scoped_cookie(viewer, anonymous_client):
    login_response, page = anonymous_client.get(viewer.launch_url), viewer.client.get("")

    assert f"HttpOnly; Path={viewer.credentials.root_path};" in login_response.headers["set-cookie"]
    assert viewer.credentials.token not in login_response.headers["location"] + page.text
    assert page.headers["content-security-policy"].startswith("default-src 'none';")
    assert page.headers["cache-control"] == "no-store"


@pytest.mark.skipif(os.name != "posix", reason="Requires SIGINT and a shell script as the browser.")
def test_command_opens_browser_with_one_time_token(ledger_path, tmp_path, anonymous_client):
    record_run(ledger_path)
    browser_script = tmp_path / "browser"
    browser_script.write_text('#!/bin/sh\necho "$1"\n')
    browser_script.chmod(0o700)
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with Shell.start_process(
        f"view --ledger {ledger_path} --json", env=os.environ | {"BROWSER": str(browser_script)}, **pipe_options
    ) as process:
        try:
            startup_info, browser_url = json.loads(process.stdout.readline()), process.stdout.readline().strip()
            statuses = [
                anonymous_client.get(url).status_code for url in (browser_url, browser_url, startup_info["url"])
            ]
            page = anonymous_client.get(startup_info["url"], follow_redirects=True)
        finally:
            process.send_signal(signal.SIGINT)
        assert process.communicate() == ("", "")

    assert startup_info["url"].startswith(f"http://127.0.0.1:{startup_info['port']}/?token=")
    assert statuses == [303, 403, 303]
    assert "4 decisions" in page.text
    assert process.returncode == 130


@pytest.mark.skipif(os.name != "posix", reason="Requires SIGINT.")
def test_interrupt_does_not_wait_for_background_job(ledger_path, anonymous_client):
    record_run(ledger_path)
    program = f"""
import sys, threading
from adjudge import Ledger
from adjudge.cli import main
Ledger.verify = lambda *_: threading.Event().wait()
sys.exit(main(["view", "--no-open", "--json", "--ledger", {ledger_path!r}]))
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        try:
            root_url = anonymous_client.get(json.loads(process.stdout.readline())["url"], follow_redirects=True).url
            assert "Verifying…" in anonymous_client.get(f"{root_url}verify?head=").text
            process.send_signal(signal.SIGINT)

            assert process.wait(30) == 130
        finally:
            process.kill()


def test_missing_ledger_and_occupied_port_are_reported(ledger_path, capsys):
    assert main(["view", "--no-open", "--ledger", ledger_path]) == 2
    assert "There is no ledger at" in capsys.readouterr().err

    record_run(ledger_path)
    with create_listener(0) as listener:
        assert main(["view", "--no-open", "--ledger", ledger_path, "--port", str(listener.getsockname()[1])]) == 2
    assert "Choose another with --port" in capsys.readouterr().err


def test_help_imports_no_web_or_database_library():
    program = "import sys; from adjudge.cli import main; main(['view', '--help']); print(*sys.modules)"
    module_names = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout

    assert "adjudge.cli.serve" in module_names.split()
    assert not {"starlette", "uvicorn", "jinja2", "sqlite3", "psycopg"} & set(module_names.split())
