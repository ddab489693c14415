"""A ledger of support tickets, and a viewer that serves it on the loopback interface."""

import html
import re
from contextlib import contextmanager

import httpx2

from adjudge import Judge, Ledger, choose_from, means
from adjudge.server.http import ViewerCredentials
from adjudge.server.viewer.app import create_viewer_app
from adjudge.testing import ScriptedModel
from harness.serve_process import serve_in_thread

MARKUP = '"><img src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}\x1b[31m\u202e'
DISPLAYED_MARKUP = MARKUP.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")
TICKETS = [
    {"id": "certain", "body": "I want my money back", "probability": 0.97},
    {"id": "likely", "body": "Could I perhaps be repaid?", "probability": 0.8},
    {"id": "tied", "body": "Über the invoice", "probability": 0.5},
    {"id": "closed", "body": "Thanks, all is well", "probability": 0.02},
]


def is_open(ticket):
    return ticket["id"] != "closed"


REFUND = means("The customer asks for a refund.").named("refund")
RULES = {
    "refund": REFUND,
    "compound": is_open & (REFUND | means("The customer threatens to leave.").named("leaving")),
    "team": choose_from(["billing", "bugs"], by="Which team should handle this?"),
}


def record_run(ledger_path, tickets=TICKETS, rules=RULES, script=None, **judge_options):
    """Record one run. Unless `script` overrides it, the model answers with each ticket's `probability`."""
    probabilities = {ticket["body"]: ticket["probability"] for ticket in tickets}
    default_script = {
        "refund": probabilities.get,
        "leaving": 0.03,
        "team": lambda body: {"billing": probabilities[body], "bugs": 1 - probabilities[body]},
    }
    with Judge(ScriptedModel(default_script | (script or {})), ledger=ledger_path, **judge_options) as judge:
        subjects = judge.each(tickets).seen_as(lambda ticket: ticket["body"]).identified_by(lambda ticket: ticket["id"])
        list(subjects.ask(**rules).stream())


def get_decision_path(ledger_path, subject):
    with Ledger(ledger_path) as ledger:
        return f"decisions/{ledger.why(subject=subject).decision_id}"


def extract_text(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


class ViewerSession:
    """A running viewer, and a client that has logged in through `launch_url`."""

    def __init__(self, launch_url, credentials, client):
        self.launch_url, self.credentials, self.client = launch_url, credentials, client
        client.base_url = self.root_url = str(client.get(launch_url).url)

    def get_text(self, path, expected_status=200):
        response = self.client.get(path)
        assert response.status_code == expected_status
        return extract_text(response.text)


@contextmanager
def start_viewer(ledger_path):
    credentials = ViewerCredentials()
    app = create_viewer_app(lambda: Ledger(ledger_path), credentials)
    with serve_in_thread(app) as url, httpx2.Client(follow_redirects=True, trust_env=False) as client:
        yield ViewerSession(f"{url}/?token={credentials.token}", credentials, client)
