import pytest
from playwright.sync_api import expect

from adjudge import Judge, Ledger, NoulAnswer, choose_from, means, scale
from adjudge.core.questions import Passage
from adjudge.testing import ScriptedModel
from tests.core.sample_answers import QUANTITY_GUARD, locate_sentence
from tests.server.viewer.sample_ledger import DISPLAYED_MARKUP, MARKUP, RULES, TICKETS, get_decision_path, record_run


@pytest.fixture
def page(browser, viewer):
    """A page that has opened the launch URL. It must log no errors, and send requests only to the viewer."""
    with browser.new_context() as context:
        browser_page, errors, requests = context.new_page(), [], []
        browser_page.on("console", lambda message: errors.append(message.text))
        browser_page.on("pageerror", lambda error: errors.append(error))
        browser_page.on("request", lambda request: requests.append(request))
        browser_page.goto(viewer.launch_url)
        yield browser_page
    assert errors == []
    assert all(request.url.startswith(viewer.root_url) for request in requests[1:])
    assert not any(viewer.credentials.token in request.headers.get("referer", "") for request in requests)


def get_page_paths(ledger_path, subject):
    paths = ["", "runs/last", "runs/last/thresholds", "decisions", "review", get_decision_path(ledger_path, subject)]
    return [*paths, "compare?first=previous&second=last", "verify?head="]


def test_slider_updates_count_and_histogram(page, viewer, ledger_path):
    record_run(ledger_path)
    page.goto(f"{viewer.root_url}runs/last/thresholds?rule=refund")
    expect(page.locator("#changed-count")).to_have_text("0")

    page.get_by_label("Yes at or above").fill("0.81")
    page.get_by_label("Yes at or above").press("ArrowLeft")
    expect(page.locator("#changed-count")).to_have_text("1")
    expect(page.locator(".histogram rect.true:not(.interval)")).to_have_count(2)
    expect(page.get_by_role("link", name="likely")).to_be_visible()

    page.get_by_label("No at or below").fill("0.99")
    expect(page.get_by_label("Yes at or above")).to_have_value("0.99")
    expect(page.locator("#changed-count")).to_have_text("3")


def test_keyboard_navigation_opens_decision(page, viewer, ledger_path):
    record_run(ledger_path)
    page.keyboard.press("d")
    page.wait_for_url("**/decisions")
    page.keyboard.type("/repaid\n")
    page.wait_for_url("**/decisions?text=repaid*")
    page.keyboard.type("j\n")
    page.wait_for_url(viewer.root_url + get_decision_path(ledger_path, "likely"))
    page.keyboard.press("?")

    expect(page.locator("#shortcuts")).to_contain_text("See the run")
    expect(page.locator("#shortcuts")).to_be_visible()


def test_markup_and_control_characters_are_escaped(page, viewer, ledger_path):
    rules = {MARKUP: means(MARKUP), "team": choose_from([MARKUP, "bugs"], by="Which team?")}
    for answer in (True, False):
        script = {MARKUP: answer, "team": MARKUP}
        record_run(
            ledger_path, [{"id": MARKUP, "body": MARKUP, "probability": 1}], rules, script, tags={"file": MARKUP}
        )

    for path in [*get_page_paths(ledger_path, MARKUP)[:-1], f"decisions?text={MARKUP}&rule={MARKUP}"]:
        page.goto(viewer.root_url + path)
        expect(page.locator("main")).to_contain_text(DISPLAYED_MARKUP)
        assert page.locator("main img, main script").count() == 0


def test_pages_fit_narrow_viewport(page, viewer, ledger_path):
    for _ in range(2):
        record_run(ledger_path, [{"id": "x" * 150, "body": "y" * 900, "probability": 0.5}])
    page.set_viewport_size({"width": 360, "height": 700})

    for path in get_page_paths(ledger_path, "x" * 150):
        page.goto(viewer.root_url + path)
        expect(page.locator("progress")).to_have_count(0)
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 360, path


def test_colors_follow_system_scheme(page):
    brightness = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        brightness[scheme] = page.evaluate(r"() => +getComputedStyle(document.body).backgroundColor.match(/\d+/)")

    assert brightness["dark"] < 50 < 200 < brightness["light"]


def read_review_labels(ledger_path):
    with Ledger(ledger_path) as ledger:
        return [[review.label for review in ledger.why(decision.decision_id).reviews] for decision in ledger.log()]


def press_navigation_key(page, key):
    with page.expect_navigation():
        page.keyboard.press(key)


def test_review_shortcuts_skip_answer_and_revise(page, viewer, ledger_path):
    record_run(ledger_path, TICKETS[:2], {"refund": RULES["refund"]})
    press_navigation_key(page, "q")
    skipped_text = page.locator("#row").inner_text()
    press_navigation_key(page, "s")
    answered_text = page.locator("#row").inner_text()
    press_navigation_key(page, "y")
    expect(page.locator("#row")).to_have_text(skipped_text)
    expect(page.locator("#comparison")).to_contain_text(answered_text)

    press_navigation_key(page, "b")
    expect(page.locator("#row")).to_have_text(answered_text)
    expect(page.locator(".options [aria-current]")).to_contain_text("Yes")
    press_navigation_key(page, "n")
    press_navigation_key(page, "y")
    expect(page.get_by_role("heading", name="All reviewed")).to_be_visible()
    assert sorted(read_review_labels(ledger_path)) == [[True], [True, False]]


def test_review_selects_option_by_digit_or_filter(page, viewer, ledger_path):
    options = [f"desk_{index}" for index in range(30, 0, -1)]
    rules = {"desk": choose_from(options, by="Which desk?"), "urgency": scale("How urgent?", ["Later", "Now"])}
    record_run(ledger_path, TICKETS[:1], rules, {"desk": "desk_7", "urgency": 0})

    page.goto(f"{viewer.root_url}review?rule=urgency")
    press_navigation_key(page, "2")
    page.goto(f"{viewer.root_url}review?rule=desk")
    expect(page.get_by_label("Find an option")).to_be_focused()
    page.keyboard.type("\nDesk 3")
    expect(page.locator(".options button:visible")).to_have_count(4)
    press_navigation_key(page, "Enter")
    assert read_review_labels(ledger_path) == [["Now", "desk_3"]]


SENTENCE = '</mark><img src=x> "Refund" 💸 &amp; go.'
# The first occurrence of the sentence must not be highlighted.
LONG_TEXT = f"👨‍👩‍👧 {SENTENCE}\n" + "Filler 🙂.\n" * 100 + f"Before. {SENTENCE} After."


def record_sentence(ledger_path, state, *path):
    sentence = locate_sentence(LONG_TEXT, SENTENCE, *path)
    answer = NoulAnswer(
        0.99, Passage("Filler", 1, 2), supporting_sentence=sentence, guard=QUANTITY_GUARD, answered_by="<b>large"
    )
    with Judge(ScriptedModel({"refund": answer}), ledger=ledger_path) as judge:
        return judge.given(state).ask(refund=RULES["refund"]).run().decision_id


def assert_highlight(container, expected_text):
    highlight = container.locator("mark")
    expect(highlight).to_have_text(expected_text)
    expect(highlight).to_be_in_viewport()
    before, after = highlight.evaluate("mark => [mark.previousSibling.data, mark.nextSibling.data]")
    assert before.endswith("Before. ")
    assert after.startswith(" After.")


@pytest.mark.parametrize(
    ("state", "path", "expected_text"),
    [
        (LONG_TEXT, (), SENTENCE),
        ({"title": SENTENCE, "body": LONG_TEXT}, ("body",), SENTENCE),
        ([1.5, LONG_TEXT, SENTENCE], (1,), SENTENCE.replace('"', r"\"")),
        ({"turns": [{"a": None, "b": LONG_TEXT, "c": SENTENCE}]}, ("turns", 0, "b"), SENTENCE.replace('"', r"\"")),
    ],
    ids=["string", "field", "list", "nested"],
)
def test_decision_highlights_sentence(page, viewer, ledger_path, state, path, expected_text):
    page.goto(f"{viewer.root_url}decisions/{record_sentence(ledger_path, state, *path)}")

    assert_highlight(page.locator("#state"), expected_text)
    expect(page.locator(".answer")).to_contain_text("by <b>large Guard quantity: Use a predicate.")
    expect(page.locator(".answer blockquote p")).to_have_text(SENTENCE)
    assert page.locator("main img").count() == 0


def test_review_highlights_sentence_after_answer(page, viewer, ledger_path):
    record_sentence(ledger_path, LONG_TEXT)
    press_navigation_key(page, "q")
    expect(page.locator("#row")).to_contain_text(SENTENCE)
    assert page.locator("mark").count() == 0

    press_navigation_key(page, "y")
    assert_highlight(page.locator("#comparison"), SENTENCE)
    press_navigation_key(page, "b")
    assert_highlight(page.locator("#row"), SENTENCE)
