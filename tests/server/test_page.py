"""The web page, in Chromium."""

import asyncio
import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from salvor_core import Agent, Budgets, GraphBuilder, ModelError
from salvor_core.testing import ScriptedModel, calls

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
CHANGE_PLACE = """hash => hash === location.hash || new Promise(shown => {
    addEventListener("hashchange", () => shown(), {once: true});
    location.hash = hash;
})"""


@pytest.fixture(scope="module")
async def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("these tests need chromium on PATH (apt-get install chromium)")
    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=path)


@pytest.fixture
async def page(browser):
    """A script error or a breach of the Content-Security-Policy fails the test."""
    errors = []
    async with await browser.new_context(locale="en-US") as context:
        page = await context.new_page()
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda note: "Security" in note.text and errors.append(note.text))
        yield page
    assert not errors


async def visit(page, site, place):
    await page.goto(f"{site.url}/#token={site.token}")
    await expect(page).to_have_url(f"{site.url}/#/runs")
    # A change of address is acted on later, and until then the list of runs is still shown.
    await page.evaluate(CHANGE_PLACE, f"#/{place}")


async def press(scope, name):
    await scope.get_by_role("button", name=name).click()


async def shows(page, text):
    await expect(page.get_by_text(text).filter(visible=True).first).to_be_visible()


async def test_the_links_token_is_sent_in_a_header_and_nowhere_else(page, site):
    requests = []
    page.on("request", lambda request: requests.append(request))
    await page.goto(f"{site.url}/#token={site.token}")
    await shows(page, "No runs yet")
    assert site.token not in page.url
    for request in requests:
        assert request.url.startswith(site.url) and site.token not in request.url
        assert not request.headers.get("referer")

    await press(page, "Sign out")
    await page.get_by_label("Token").fill("wrong")
    await page.keyboard.press("Enter")
    await shows(page, "does not accept that token")
    await page.get_by_label("Token").fill(site.token)
    await page.keyboard.press("Enter")
    await shows(page, "No runs yet")


async def test_runs_are_filtered_by_state_and_label_and_show_their_cost(page, site):
    for desk in ("eu", "us"):
        site.refund(labels={"desk": desk})
    site.start("clerk", labels={"desk": "eu"})
    await visit(page, site, "runs")
    rows = page.locator("tbody tr")
    await expect(rows).to_have_count(3)
    await expect(rows.first).to_contain_text("$0.03")
    await page.get_by_role("searchbox").fill("desk=eu")
    await page.keyboard.press("Enter")
    await expect(rows).to_have_count(2)
    await page.get_by_role("link", name="Waiting").click()
    await expect(rows).to_have_count(1)


async def test_a_run_of_a_model_with_no_price_does_not_look_free(page, site):
    run = site.start(Agent("unlisted", client=ScriptedModel(["Hi"])), "Hello")
    await visit(page, site, "runs")
    await expect(page.locator("tbody tr")).to_contain_text("unpriced")
    await visit(page, site, f"runs/{run.id}")
    await shows(page, "unpriced")


async def test_approving_and_refusing_in_the_inbox_of_a_mounted_app(page, open_site):
    site = open_site(prefix="/ops", auth=lambda request: "reviewer")
    wanted, unwanted = site.refund("A1"), site.refund("B2")
    await page.set_viewport_size({"width": 360, "height": 700})
    await page.goto(f"{site.url}#/inbox")
    await press(page.get_by_role("article").filter(has_text="order:B2"), "Refuse")
    await expect(page.get_by_role("article")).to_have_count(1)
    await expect(page.get_by_role("article")).to_be_focused()
    assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    await press(page, "Approve")
    await shows(page, "Nothing needs you")
    assert site.rest(wanted.id).state == site.rest(unwanted.id).state == "completed"
    assert site.shop.ledger == ["A1"]

    await page.goto(f"{site.url}/#/runs/{unwanted.id}")
    await press(page, "review: Refused")
    await shows(page, "Answer, from reviewer")


async def test_a_run_is_approved_by_keyboard_and_followed_live(page, site):
    run = site.refund()
    site.hold_calls()
    await visit(page, site, f"runs/{run.id}")
    await page.get_by_role("button", name="review: Waiting").press("ArrowUp")
    await expect(page.get_by_label("Node", exact=True)).to_contain_text("lamp")
    await page.get_by_role("button", name="Approve").press("Enter")
    await expect(page.get_by_role("button", name="refund: Running")).to_be_visible()
    site.release_calls()
    await shows(page, "Completed")
    await page.get_by_role("tab", name="Graph").press("ArrowRight")
    await page.get_by_role("listbox").press("End")
    await expect(page.get_by_label("Call", exact=True)).to_contain_text("refunded")


async def test_a_form_is_made_from_the_schema_and_keeps_what_was_typed(page, site):
    run = site.start("ship")
    await visit(page, site, "inbox")
    await page.get_by_label("Carrier").select_option(label="courier")
    await page.get_by_label("Count").fill("9007199254740993")
    await page.get_by_label("Tags").fill("glass\nheavy")
    await page.get_by_label("Code").fill("lower")
    await press(page, "Send answer")
    await expect(page.get_by_role("alert")).to_contain_text("code")
    site.refund()
    await expect(page.get_by_role("article")).to_have_count(2)
    await page.get_by_label("Code").fill("UP")
    await press(page, "Send answer")
    await shows(page, "Answer sent")
    answer = {"carrier": "courier", "count": 2**53 + 1, "code": "UP", "tags": ["glass", "heavy"]}
    assert site.rest(run.id).output == answer
    await page.goto(f"{site.url}/#/runs/{run.id}?tab=result")
    await shows(page, "9007199254740993")


async def test_writes_in_doubt_are_settled_either_way(page, site):
    runs = [site.refund(order) for order in ("A1", "B2")]
    for run in runs:
        site.shop.trouble["refund"] = "connection reset"
        site.call(site.runtime.resume(run.id, {"approved": True}))
    await visit(page, site, "inbox")
    first = page.get_by_role("article").filter(has_text="order:A1")
    await first.get_by_label("Its output").fill('{"found": true}')
    await press(first, "It happened")
    await expect(page.get_by_role("article")).to_have_count(1)
    await press(page, "It did not happen")
    await shows(page, "Nothing needs you")
    assert [site.rest(run.id).output for run in runs] == [{"found": True}, {"refunded": "B2"}]
    assert site.shop.ledger == ["B2"]


async def test_budgets_failures_and_held_runs_are_seen_to_in_the_inbox(page, site):
    site.shop.trouble.update(lookup="the shop is closed", fragile="a bug")
    failed, poor = site.refund(), site.start("clerk", budgets=Budgets(max_steps=1))
    with pytest.raises(KeyError):
        site.start("fragile", run_id="held")
    await visit(page, site, "inbox")
    await shows(page, "the shop is closed")
    for name in ("Try again", "Extend and go on", "Retry"):
        await press(page, name)
        await expect(page.get_by_role("button", name=name)).to_have_count(0)
    await shows(page, "Refund this order?")
    states = [site.rest(run).state for run in ("held", poor.id, failed.id)]
    assert states == ["completed", "completed", "suspended"]


async def test_a_fork_shows_the_writes_that_would_repeat_before_it_can_be_made(page, site):
    run = site.refund()
    site.call(site.runtime.resume(run.id, {"approved": True}))
    await visit(page, site, f"runs/{run.id}")
    await press(page, "refund: Done")
    await press(page, "Fork from here")
    dialog = page.get_by_role("dialog")
    await expect(dialog.locator(".hazards")).to_contain_text("order:A1")
    await expect(dialog.get_by_role("button", name="Fork")).to_be_disabled()
    assert site.shop.ledger == ["A1"]
    await dialog.get_by_label("Make this write again").check()
    await press(dialog, "Fork")
    await shows(page, "Forked from")
    await shows(page, "Completed")
    assert site.shop.ledger == ["A1", "A1"]


async def test_forking_an_open_run_needs_a_choice_and_a_second_fork_needs_consent(page, site):
    run = site.refund()
    dialog = page.get_by_role("dialog")

    async def open_dialog():
        await visit(page, site, f"runs/{run.id}")
        await press(page, "lookup: Done")
        await press(page, "Fork from here")
        await expect(dialog.get_by_role("button", name="Fork")).to_be_disabled()

    await open_dialog()
    await dialog.get_by_label("Replace it").check()
    await press(dialog, "Fork")
    await shows(page, "Forked from")
    origin, fork = site.call(site.runtime.list())
    assert site.rest(origin.id).status["reason"] == f"replaced by run {fork.id}"
    await open_dialog()
    await expect(dialog.locator(".hazards")).to_contain_text("may still make writes")
    await dialog.get_by_label("Go ahead alongside that run").check()
    await press(dialog, "Fork")
    await shows(page, "Forked from")
    assert len(site.call(site.runtime.list())) == 3


async def test_a_conversation_grows_as_the_agent_goes_on(page, site):
    site.hold_calls()
    await visit(page, site, f"runs/{site.client.start_run('clerk', 'Where is my lamp?')}")
    await shows(page, "Where is my lamp?")
    await shows(page, "desk")
    site.release_calls()
    await shows(page, "It is on its way.")


async def test_a_reply_in_progress_is_not_repeated_when_the_page_reconnects(page, site):
    speakers = asyncio.Queue()

    async def speak_slowly(_request, on_text):
        on_text("Knock")
        speakers.put_nowait(on_text)
        await asyncio.Future()

    site.shop.model.complete = speak_slowly
    await visit(page, site, f"runs/{site.client.start_run('clerk')}")
    await shows(page, "Knock")
    async with page.expect_response("**/live?*"):
        await page.evaluate("dispatchEvent(new Event('visibilitychange'))")
    site.loop.call_soon_threadsafe(site.call(speakers.get()), ", who is there?")
    await expect(page.get_by_text("Knock, who is there?", exact=True)).to_be_visible()


async def test_markup_from_a_run_is_shown_as_text_in_every_view(page, site):
    markup, g = site.markup, GraphBuilder()
    schema = {"properties": {markup: {"enum": [markup], "description": markup}}}
    g.gate(markup, markup, after=g.agent("clerk", after=g.tool("echo")), schema=schema)
    run = site.start(g.build(), {markup: markup}, labels={"name": markup, "note": markup})
    places = [f"runs/{run.id}?tab={tab}" for tab in ("graph", "timeline", "conversation")]
    for place in ("runs", "inbox", *places, f"runs/{run.id}?tab=result"):
        await visit(page, site, place)
        scope = page.get_by_role("tabpanel" if "tab" in place else "main")
        await expect(scope).to_contain_text("<b>hi</b>")
        await expect(page.locator("main img, main script, main b")).to_have_count(0)


async def test_a_long_run_builds_only_the_rows_in_view(page, site):
    g = GraphBuilder()
    g.map("each", "echo", concurrency=8)
    run = site.start(g.build(), list(range(1000)))
    await visit(page, site, f"runs/{run.id}")
    await expect(page.get_by_role("button", name="each: Done, 1,000 of 1,000")).to_be_visible()
    await page.get_by_role("tab", name="Timeline").click()
    await page.get_by_role("listbox").press("End")
    await expect(page.get_by_role("option", selected=True)).to_contain_text("each[999]")
    assert await page.get_by_role("option").count() < 60


async def test_a_run_is_abandoned_only_after_asking(page, site):
    run = site.refund()
    await visit(page, site, f"runs/{run.id}")
    await press(page, "Abandon")
    await page.get_by_role("dialog").get_by_label("Reason").fill("a duplicate")
    assert site.rest(run.id).state == "suspended"
    await press(page.get_by_role("dialog"), "Abandon")
    await expect(page.locator(".run-head")).to_contain_text("a duplicate")
    await expect(page.get_by_role("article")).to_have_count(0)


async def test_a_cut_off_reply_is_asked_for_again_and_names_who_took_over(page, site):
    def answer(request):
        if "tools" in request:
            return calls("transfer_to_billing")
        cut = {"content": "It beg", "stop_reason": "max_tokens"}
        return cut if request["max_tokens"] == 50 else f"Room for {request['max_tokens']}."

    site.runtime.catalog.client = ScriptedModel(answer)
    billing = Agent("m", name="billing", max_response_tokens=50)
    run = site.start(Agent("m", name="desk", handoffs=[billing], instructions=lambda _: "Hi."), "?")
    await visit(page, site, "inbox")
    await shows(page, "A reply was cut off")
    await press(page, "Ask again")
    await shows(page, "Asking again")
    await page.evaluate(CHANGE_PLACE, f"#/runs/{run.id}")
    await page.get_by_role("tab", name="Conversation").click()
    await expect(page.locator(".message").last).to_have_text("billingRoom for 100.")


async def test_a_summary_is_not_shown_as_the_agents_reply(page, site):
    def answer(request):
        if request.get("system") != "Talk.":
            raise ModelError("no summary today", billed=False)
        return "word " * 200

    site.runtime.catalog.client = ScriptedModel(answer)
    agent = Agent("m", "Talk.", name="desk", history=1000)
    for _ in range(10):
        if (run := site.call(site.runtime.send(agent, "c", "More."))).waits:
            break
    await visit(page, site, f"runs/{run.id}")
    await page.get_by_role("tab", name="Timeline").click()
    await shows(page, "m (summary)")
    await page.get_by_role("tab", name="Conversation").click()
    await shows(page, "No conversation")
