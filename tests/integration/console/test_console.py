"""The console's jobs, done in headless Chromium through a gateway with keys and one without."""

import csv
import hashlib
import json
import re
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
from playwright.sync_api import expect

from octavo import Client
from tests.support.http import fetch, sent
from tests.support.programs import OCTAVO, Program, start_local_server
from tests.support.scripted_chat import save_scripted_chat
from tests.support.served_adapters import listed, make_sample
from tests.support.serving import wait_for

MARKUP = '<img src=x onerror="alert(1)"><b>bold</b> &amp;'
ANSWERS = {"base": "Nothing was adapted.", "plain": "Hello there, café.", "markup": MARKUP}
RIVAL = f"Zoë {MARKUP}"
KEYS = {name: f"{name}-key-0123456789" for name in ("admin", "monitor", "acme", "user", "rival")}
KEYS_FILE = f"""
[tenants.ops]
admin_keys = ["{KEYS["admin"]}"]
monitor_keys = ["{KEYS["monitor"]}"]
[tenants.acme]
adapter_keys = ["{KEYS["acme"]}"]
keys = ["{KEYS["user"]}"]
[tenants.'{RIVAL}']
adapter_keys = ["{KEYS["rival"]}"]
"""


@dataclass
class Site:
    url: str
    keyed_url: str
    keys_file: Path
    store: Path
    client: Client
    # Each adapter's chat template makes the model give the answer of that name.
    folders: dict[str, Path]


@pytest.fixture(scope="module")
def running_site(browser, tmp_path_factory):
    root = tmp_path_factory.mktemp("console")
    model, _ = save_scripted_chat(root / "model", ANSWERS)
    folders = {cue: root / cue for cue in ("plain", "markup")}
    make_sample(folders["plain"], model, target_modules=["q_proj"])
    shutil.copytree(folders["plain"], folders["markup"])
    for cue, folder in (folders | {"base": root / "model"}).items():
        (folder / "chat_template.jinja").write_text(f"{{{{ messages[-1].content }}}}<|{cue}|>")
    keys = root / "keys.toml"
    keys.write_text(KEYS_FILE)
    settings = {"kv_blocks": 1024, "state_dir": str(root / "state"), "gateway": True}
    with ExitStack() as stack:
        server = stack.enter_context(start_local_server(root / "model", **settings))
        flags = ("--server", server.address, "--http-port", 0, "--api-keys", keys)
        keyed = stack.enter_context(Program(*OCTAVO, "gateway", *flags))
        client = stack.enter_context(Client(server.address))
        store = root / "state" / "adapters"
        yield Site(server.url, keyed.wait_until_ready(), keys, store, client, folders)


@pytest.fixture
def site(running_site):
    yield running_site
    for name in listed(running_site.client):
        running_site.client.remove_adapter(name)


def status_with(key, site, route):
    return fetch(site.keyed_url, route, headers={"Authorization": f"Bearer {key}"})[0]


def sign_in(page, site, key, route=""):
    page.goto(f"{site.keyed_url}/#/{route}")
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def click(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def confirm(page, action):
    click(page.get_by_role("dialog"), action)
    expect(page.get_by_role("dialog")).to_have_count(0)


def choose_folder(page, folder):
    with page.expect_file_chooser() as chooser:
        click(page, "Choose a folder")
    chooser.value.set_files(folder)


def go_to(page, title):
    page.get_by_role("navigation").get_by_role("link", name=title).click()


def run_side_by_side(page, left, right):
    page.get_by_label("Left model").fill(left)
    page.get_by_label("Right model").fill(right)
    page.get_by_label("Prompt", exact=True).fill("Say it")
    page.keyboard.press("Control+Enter")
    return [page.get_by_role("region", name=f"{side} answer") for side in ("Left", "Right")]


def wait_for_usage(page, text):
    """Refreshes the page until a row has the text, since usage is recorded a little late."""
    row = page.get_by_role("row").filter(has_text=text)
    for _ in range(120):
        expect(page.locator("[aria-busy]")).to_have_count(0)
        if row.count():
            return row
        page.wait_for_timeout(500)
        click(page, "Refresh")
    raise AssertionError(f"no usage of {text}")


def assert_no_markup(page):
    expect(page.locator("b, img[src=x]")).to_have_count(0)


def test_the_files_need_no_key_and_allow_nothing_from_elsewhere(site):
    with sent(site.keyed_url, "/") as connection:
        response = connection.getresponse()
        policy = response.headers["Content-Security-Policy"]
    assert response.status == 200 and "default-src 'none'" in policy
    sources = {word for directive in policy.split("; ") for word in directive.split()[1:]}
    assert sources == {"'none'", "'self'", "'script'"}
    for route in ("/console/missing.js", "/console/..%2Ffiles.py"):
        assert fetch(site.keyed_url, route)[0] == 404
    statuses = [status_with(key, site, "/v1/status") for key in ("", KEYS["acme"], KEYS["monitor"])]
    assert statuses == [401, 403, 200]


def test_upload_split_promote_roll_back_and_remove(page, site, tmp_path):
    def serving():
        adapter = listed(site.client)["support/v1"]
        return adapter.digest, adapter.canary_percent

    page.goto(f"{site.url}/#/adapters")
    expect(page.get_by_text("No adapters yet")).to_be_visible()
    trained = shutil.copytree(site.folders["plain"], tmp_path / "my adapter")
    shutil.copytree(site.folders["markup"], trained / "checkpoint-10")
    (trained / "optimizer.pt").write_bytes(b"state")
    click(page, "Upload adapter")
    choose_folder(page, trained)
    click(page, "Upload")
    expect(page.get_by_role("alert")).to_contain_text("name: must have 1 to 128 characters")
    page.get_by_label("Name", exact=True).fill("support/v1")
    confirm(page, "Upload")
    first, _ = serving()
    assert first == site.client.add_adapter("copy", site.folders["plain"]).digest

    click(page, "Upload version")
    choose_folder(page, site.folders["markup"])
    page.get_by_label("Canary percentage").fill("5")
    confirm(page, "Upload")
    assert serving() == (first, 5)
    click(page, "Split")
    page.get_by_label("Percentage of conversations").fill("37.5")
    confirm(page, "Split")
    expect(page.get_by_role("row").filter(has_text="Canary")).to_contain_text("37.5%")
    assert serving() == (first, 37.5)
    click(page, "Promote canary")
    confirm(page, "Promote")
    second, _ = serving()
    assert second != first

    click(page, "Roll back")
    page.keyboard.press("Escape")
    assert serving() == (second, 0)
    click(page, "Roll back")
    confirm(page, "Roll back")
    assert serving() == (first, 0)
    click(page, "Make current")
    confirm(page, "Make current")
    assert serving() == (second, 0)
    click(page, "Remove")
    confirm(page, "Remove")
    expect(page.locator("tbody a")).to_have_text(["copy"])


def test_the_playground_shows_two_answers_as_text_and_the_overview_counts_them(page, site):
    digests = [site.client.add_adapter(it, site.folders[it]).digest for it in ("plain", "markup")]
    page.goto(site.url)
    expect(page.get_by_role("row").filter(has_text="CPU")).to_contain_text("Live")
    go_to(page, "Playground")
    sides = run_side_by_side(page, "plain", f"markup@{digests[1][:6]}")
    for side, cue, digest in zip(sides, ("plain", "markup"), digests, strict=True):
        expect(side.get_by_role("status")).to_contain_text(f"Version {digest[:8]}")
        expect(side.locator(".output")).to_have_text(ANSWERS[cue])
    left, right = run_side_by_side(page, "", MARKUP)
    expect(left.locator(".output")).to_have_text(ANSWERS["base"])
    expect(right.get_by_role("alert")).to_contain_text(MARKUP)
    assert_no_markup(page)
    # Without a template's cue, the model never ends its answer.
    page.get_by_label("Format").select_option("Plain text")
    page.get_by_label("Max tokens").fill("4000")
    run_side_by_side(page, "", MARKUP)
    expect(left.get_by_role("status")).to_have_text("Streaming…")
    click(page, "Stop")
    expect(left.get_by_role("status")).to_have_text("Stopped.")
    expect(left.locator(".output")).not_to_be_empty()

    go_to(page, "Overview")
    for title in ("Output tokens a second", "Time to first token"):
        line = page.get_by_role("region", name=title).locator(".line.series-0")
        expect(line).to_have_attribute("d", re.compile(r"[ML][\d.]+ \d\d?(?!\d)"))
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_have_text("The gateway does not answer.")
    go_to(page, "Adapters")
    expect(page.get_by_text("This could not be loaded")).to_be_visible()
    page.context.set_offline(False)
    click(page, "Try again")
    expect(page.locator("tbody a")).to_have_text(["markup", "plain"])


def test_rates_and_percentiles_come_from_the_growth_of_the_totals(page, site):
    def status(time, num_steps, num_tokens, buckets):
        worker = {"address": "a", "is_live": True, "busy_seconds": time / 4}
        histogram = dict(zip(("0.5", "2.5", "10.0", "+Inf"), buckets, strict=True))
        return {
            "time": time,
            "workers": [worker | {"num_steps": num_steps, "num_new_tokens": num_tokens}],
            "requests": {"length": buckets[-1]} | ({"internal": 5} if time else {}),
            "prompt_tokens": 4 * num_tokens,
            "cached_tokens": num_tokens,
            "first_token_seconds": histogram,
            "per_token_seconds": histogram,
        }

    page.goto(site.url)
    between = "async (pair) => (await import('./console/live.js')).figuresBetween(...pair)"
    before = status(0, 50, 1000, [7, 7, 7, 7])
    figures = page.evaluate(between, [before, status(10, 60, 3000, [7, 87, 107, 107])])
    names = ("outputRate", "promptRate", "hitShare", "requestRate", "failureRate")
    assert [figures[name] for name in names] == [200, 800, 0.25, 10.5, 0.5]
    assert figures["firstToken"] == [1.75, 8.125] and figures["workers"][0]["busyShare"] == 0.25
    after_a_new_lease = status(10, 2, 10, [7, 7, 7, 7])
    assert page.evaluate(between, [before, after_a_new_lease])["outputRate"] == 0


def test_a_tenant_manages_its_own_adapters_and_learns_nothing_of_others(page, site):
    site.client.add_adapter("shared", site.folders["plain"], tenants=["acme", RIVAL])
    site.client.add_adapter("rivals-only", site.folders["markup"], tenants=[RIVAL])
    for tenant in ("acme", RIVAL):
        site.client.generate([5, 6], adapter="shared", tenant=tenant, max_tokens=1)
    answers = []

    def record(route):
        response = route.fetch()
        answers.append(response.text())
        route.fulfill(response=response)

    page.route("**/v1/**", record)
    sign_in(page, site, "not-a-key")
    expect(page.get_by_role("alert")).to_have_text("The gateway does not know this key.")
    page.get_by_label("API key").fill(f" {KEYS['acme']} ")
    click(page, "Sign in")
    expect(page.get_by_role("navigation")).to_have_text("AdaptersUsagePlayground")
    expect(page.locator("tbody a")).to_have_text(["shared"])
    page.locator("tbody a").click()
    expect(page.get_by_text("Only an administrator can change")).to_be_visible()
    expect(page.locator("main button")).to_have_count(0)
    go_to(page, "Usage")
    wait_for_usage(page, "shared")
    page.unroute_all(behavior="wait")
    assert len(answers) > 4 and not [it for it in answers if "onerror" in it or "rivals" in it]

    page.goto(f"{site.keyed_url}/#/adapters/rivals-only")
    expect(page.get_by_role("alert")).to_contain_text("no adapter is named")
    go_to(page, "Adapters")
    click(page, "Upload adapter")
    choose_folder(page, site.folders["plain"])
    confirm(page, "Upload")
    assert listed(site.client)["@acme/plain"].tenants == ["acme"]

    click(page, "Sign out")
    page.get_by_label("API key").fill(KEYS["user"])
    click(page, "Sign in")
    expect(page.get_by_text("This key can use adapters but not change them")).to_be_visible()
    expect(page.locator("main button")).to_have_count(0)
    site.keys_file.write_text(KEYS_FILE.replace(KEYS["user"], "another-key-0123456789"))
    wait_for(lambda: status_with(KEYS["user"], site, "/v1/whoami") == 401, "the revocation")
    go_to(page, "Usage")
    expect(page.get_by_role("alert")).to_have_text("The gateway no longer accepts your key.")


def test_an_administrator_sees_every_tenant_and_their_names_as_text(page, site):
    sign_in(page, site, KEYS["rival"], "adapters")
    click(page, "Upload adapter")
    choose_folder(page, site.folders["markup"])
    page.get_by_label("Name", exact=True).fill("theirs")
    confirm(page, "Upload")
    click(page, "Sign out")

    sign_in(page, site, KEYS["admin"], "adapters")
    click(page, "Upload adapter")
    choose_folder(page, site.folders["plain"])
    page.get_by_label("Who may use it").select_option("Only some tenants")
    page.get_by_label("Tenants", exact=True).fill(f"acme, {RIVAL}")
    confirm(page, "Upload")
    assert listed(site.client)["plain"].tenants == [RIVAL, "acme"]
    go_to(page, "Adapters")
    page.get_by_role("row").filter(has_text=RIVAL).get_by_role("link", name="/theirs").click()
    expect(page.get_by_role("row").filter(has_text="Current")).to_contain_text(f"{RIVAL} (key")
    assert_no_markup(page)
    page.get_by_role("link", name="Try it").click()
    left, _ = run_side_by_side(page, page.get_by_label("Left model").input_value(), "")
    expect(left.get_by_role("status")).to_contain_text(f"Counted for {RIVAL}")
    expect(left.locator(".output")).to_have_text(MARKUP)

    go_to(page, "Usage")
    page.get_by_label("Grouping").select_option("By tenant and adapter")
    cells = wait_for_usage(page, "theirs").get_by_role("cell").all_inner_texts()
    assert (cells[0], cells[2]) == (RIVAL, "1")
    assert_no_markup(page)
    with page.expect_download() as download:
        click(page, "Download CSV")
    with download.value.path().open(encoding="utf-8-sig") as file:
        (row,) = (it for it in csv.reader(file) if it[1].endswith("/theirs"))
    assert (row[0], row[2:]) == (RIVAL, cells[2:])


def test_a_keyless_gateway_explains_why_it_takes_no_changes(page, site):
    page.set_extra_http_headers({"X-Octavo-Tenant": "behind-a-proxy"})
    page.goto(f"{site.url}/#/adapters")
    expect(page.get_by_text("--keyless-adapter-changes")).to_be_visible()
    expect(page.get_by_role("button", name="Upload adapter")).to_have_count(0)


def test_two_thousand_adapters_can_be_searched_by_keyboard_on_a_phone(page, running_site):
    """This test must be the last, since removing its adapters would take a minute."""
    site = running_site
    digest = site.client.add_adapter(
        "a-" + "long" * 30, site.folders["plain"], tenants=[RIVAL]
    ).digest
    # Records are written straight into the store, because 2,000 uploads would be slow too.
    for index in range(2000):
        name, tenants = f"team-{index % 20}/adapter-{index}", [f"owner-{index % 100:02}"]
        current = {"digest": digest, "tenants": tenants, "fingerprint": "", "kept_until": 0}
        record = site.store / "names" / hashlib.sha256(name.encode()).hexdigest()
        record.write_text(json.dumps({"name": name, "current": current, "retired": []}))
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(f"{site.url}/#/adapters")
    expect(page.get_by_text("1–50 of 2,001")).to_be_visible()  # noqa: RUF001
    expect(page.locator("tbody tr")).to_have_count(50)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    click(page, "Next")
    expect(page.locator("tbody a").first).to_have_text("team-0/adapter-980")
    page.keyboard.press("/")
    page.keyboard.type("OWNER-07")
    expect(page.locator("tbody tr")).to_have_count(20)
    page.keyboard.type(" 1907")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("team-7/adapter-1907")
    page.go_back()
    expect(page.locator("tbody a")).to_have_text(["team-7/adapter-1907"])
    page.get_by_label("Search adapters").fill("no such thing")
    expect(page.get_by_text("No adapter matches")).to_be_visible()
