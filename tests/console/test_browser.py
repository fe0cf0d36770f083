"""The console in Chromium, for each role, on the demo's records."""

import re
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect

import semel
from examples.demo import samples
from tests.console.browser import chromium, sign_in
from tests.console.helpers import TOKENS
from tests.ops.helpers import new_key
from tests.support.programs import ROOT

pytestmark = pytest.mark.extended

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser(server):
    for namespace, write in samples.BY_NAMESPACE.items():
        with semel.Client(server.address, namespace=namespace, token=TOKENS["write"]) as client:
            write(client)
    with chromium() as started:
        yield started


@pytest.fixture
def open_page(browser, console, closing):
    """Every test also fails on a script's error, a broken policy or a request to another host."""
    faults = []

    def make(role, **options):
        page = closing(browser.new_context(base_url=console.url, **options)).new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda it: "Security Policy" in it.text and faults.append(it.text))
        page.on("request", lambda it: it.url.startswith(console.url) or faults.append(it.url))
        page.goto("/")
        sign_in(page, TOKENS[role])
        return page

    yield make
    assert not faults


def press(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).press("Enter")


def test_an_admin_resolves_keys_from_the_queue_by_keyboard(open_page, api):
    page = open_page("admin")
    press(page, "Held keys", "link")
    page.get_by_label("Account").fill("cus_7Hq2")
    press(page, "Filter")
    expect(page.get_by_text("2 keys, oldest first")).to_be_visible()
    expect(page.get_by_role("button", name="Resolve selected")).to_be_disabled()
    page.get_by_label("Select every key on this page").press("Space")
    press(page, "Resolve 2 selected")
    page.get_by_label("Nothing happened").press("Space")
    page.keyboard.press("Tab")
    page.keyboard.type("Neither is at the provider\n")
    expect(page.get_by_role("heading", name="The next retry runs the work.")).to_be_visible()
    press(page, "Resolve 2 keys")
    expect(page.get_by_role("status")).to_contain_text("Resolved 2 keys")
    assert not api.lookup(key="refund-9917", scope="refund:cus_7Hq2").held
    assert page.evaluate("[document.cookie, localStorage.length]") == ["", 0]


def test_an_admin_is_stopped_by_a_record_that_changed_under_the_form(open_page, api, key):
    api.hold(key)
    page = open_page("admin")
    page.goto(f"/search?q={key}")
    press(page, "Resolve", "link")
    page.get_by_label("Nothing happened").check()
    page.get_by_label("Reason").fill("Not at the provider")
    press(page, "Review")
    expect(page.get_by_text("Step 2 of 2")).to_be_visible()
    api.doubt(key, on_unknown="ON_UNKNOWN_RECONCILE")
    press(page, "Resolve 1 key")
    expect(page.get_by_role("heading", name="This record has changed")).to_be_visible()
    assert api.lookup(key=key).held


def test_an_admin_corrects_a_result_with_no_script(open_page, api, key):
    api.finish(key, b'\n"first"\n')
    page = open_page("admin", java_script_enabled=False)
    page.goto(f"/search?q={key}")
    press(page, "Correct", "link")
    expect(page.locator("[name=body]")).to_have_value('\n"first"\n')
    page.locator("[name=body]").fill("\n[1,\n2]")
    page.get_by_label("Reason").fill("A typing mistake")
    press(page, "Review")
    press(page, "Correct the result")
    expect(page.get_by_role("status")).to_contain_text("Corrected.")
    assert api.lookup(key=key).result.body == b"\n[1,\n2]"


def test_support_finds_a_double_charge_and_an_accounts_records(open_page, api):
    page = open_page("support")
    page.wait_for_load_state()
    page.keyboard.type("/order-48188\n")
    expect(page.get_by_role("heading", name="The work ran twice")).to_be_visible()
    expect(page.get_by_text("Your role does not see")).to_be_visible()
    expect(page.get_by_role("link", name="Redact")).to_have_count(0)
    api.finish_many([new_key() for _ in range(230)], scope="charge:big")
    page.goto("/search?by=account&q=big")
    expect(page.get_by_text("That is the end of the search.")).to_be_visible()
    expect(page.locator("tbody tr")).to_have_count(230)
    expect(page.get_by_text("No record found")).to_be_hidden()


@pytest.mark.parametrize("role", ["read", "write"])
def test_a_services_token_does_not_get_in(open_page, role):
    expect(open_page(role).get_by_role("alert")).to_contain_text("support or the admin role")


def test_the_longest_names_fit_a_phone(open_page, api):
    key, scope = "K" * 255, f"{'O' * 200}:{'A' * 300}"
    api.hold(key, scope=scope, message="M" * 1024)
    page = open_page("admin", viewport={"width": 320, "height": 640}, color_scheme="dark")
    for address in ("/", "/held", f"/search?q={key}&list=1", "/erase", f"/search?q={key}", None):
        page.goto(address or page.get_by_role("link", name="Resolve").get_attribute("href"))
        assert page.evaluate("document.documentElement.scrollWidth") == 320, address


def test_the_demo_leaves_a_console_open(browser, closing):
    command = [sys.executable, "-m", "examples.demo", "--console"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as demo:
        try:
            url = next(
                found[0] for it in demo.stdout if (found := re.search(r"http://[\d.:]+", it))
            )
            page = closing(browser.new_context()).new_page()
            page.goto(url)
            expect(page.get_by_text("6 keys wait for a person")).to_be_visible()
            demo.send_signal(signal.SIGINT)
            assert demo.wait(60) == 0
        finally:
            demo.kill()
