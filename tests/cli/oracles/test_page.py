"""The chat page, in Chromium, against the real server."""

import re

import pytest

from support.browser import Page, chromium
from support.relay import Relay
from support.serving import serving

pytestmark = pytest.mark.oracle

MARKUP = "<img src=x onerror=\"document.title='hacked'\"><b>bold</b> **as typed**"
CODE = "    if x:\n\treturn 'é😀'  \n\n"
LETTERS = {"ignore_eos": True, "logit_bias": dict.fromkeys(range(97, 123), 30)}
ENDLESS = LETTERS | {"max_tokens": 50_000}
KEY = "öffnen"


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def server(bundle):
    with serving(bundle, "-c", 128, "-t", 1) as running:
        yield running


@pytest.fixture(scope="module")
def locked_server(scripted):
    with serving(scripted, "-c", 128, "-t", 1, "--api-key", KEY, "--alias", f"thinker={scripted}") as running:
        yield running


@pytest.fixture
def relay(server):
    """Each has a port of its own, and so the page's storage starts empty."""
    with Relay() as running:
        running.lead_to(server)
        yield running
        running.lead_to(None)
        running.shutdown()


@pytest.fixture
def page(browser, relay):
    opened = Page(browser, relay.url)
    opened.open_tab()
    opened.steer(max_tokens=3, **LETTERS)
    yield opened
    opened.devtools("Storage.clearDataForOrigin", origin=relay.url, storageTypes="local_storage")
    first, *tabs = browser.window_handles
    for tab in tabs:
        browser.switch_to.window(tab)
        browser.close()
    browser.switch_to.window(first)
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []


def saying(text):
    """Fields that make the model write exactly this, as a JSON string."""
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": text}}}}


def test_what_was_typed_is_shown_and_sent_as_it_is(page):
    page.steer(**saying("<i>x</i> **y**"))
    page.say(MARKUP)
    assert page.texts(".assistant") == ['"<i>x</i> y"']
    assert page.texts(".assistant strong") == ["y"]
    assert page.status == ""
    page.say(CODE)
    assert page.requests[-1] == [MARKUP, '"<i>x</i> **y**"', CODE]
    assert page.run("return [...document.querySelectorAll('.user')].map(e => e.innerText)") == [MARKUP, CODE]
    assert page.texts(".user *, #log i") == []
    fetched = page.run("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert {url.removeprefix(page.url) for url in fetched} == {"/v1/models", "/v1/chat/completions"}


def test_the_policy_allows_only_the_pages_own_code(server):
    policy = server.ask("/")[2]["content-security-policy"]
    sources = {re.sub(r"sha256-[^']+", "sha256", word) for part in policy.split("; ") for word in part.split()[1:]}
    assert policy.startswith("default-src 'none'")
    assert sources == {"'none'", "'self'", "data:", "'script'", "'sha256'"}


def test_a_message_to_a_stopped_server_is_marked_and_can_be_retried(page, relay, server):
    relay.lead_to(None)
    page.say("first")
    assert (page.status, page.texts(".unsent .user")) == ("Not sent", ["first"])
    assert "The server does not answer" in page["#problem"].text
    assert page.requests == []
    relay.lead_to(server)
    page.until(lambda: not page["#problem"].is_displayed())
    page.say("second")
    page.paste("a draft")
    page.press("Retry")
    page.settle()
    assert page.requests == [["second"], ["second", page.texts(".assistant")[0], "first"]]
    assert (page.texts(".user"), page.texts(".unsent"), page.draft) == (["second", "first"], [], "a draft")


def test_the_right_key_clears_its_error_and_a_restart_brings_its_models(page, relay, server, locked_server):
    before = page.texts("#model option")
    relay.lead_to(locked_server)
    page.say("hello")
    assert (page.status, page["#problem"].text) == ("Not sent", "This server needs its API key.")
    page["#key"].send_keys(KEY[:-1])
    page.until(lambda: page["#problem"].text == "The API key is wrong.")
    page["#key"].send_keys(KEY[-1])
    page.until(lambda: "thinker" in page.texts("#model option"))
    assert "key" not in page["body"].text
    assert len(before) == 1 and len(page.texts("#model option")) == 2
    page.steer(max_tokens=2, chat_template_kwargs={"enable_thinking": True})
    page.press("Retry")
    page.settle()
    assert (page.texts(".unsent"), page.texts(".reasoning")) == ([], ["HM"])
    page.browser.refresh()
    page.until(lambda: "thinker" in page.texts("#model option"))
    relay.lead_to(server)  # a restart that the page does not see
    page["#model"].click()
    page.until(lambda: page.texts("#model option") == before)


def test_stop_before_the_first_token_leaves_the_message_to_edit(page, relay):
    relay.flowing.clear()
    page.start(CODE)
    page.until(lambda: page.requests)
    assert page.status == "Waiting for the model…"
    page.start("a draft")  # Enter neither sends nor stops while an answer is awaited
    page.press("Stop")
    assert (page.status, page.texts(".status button")) == ("Not sent: you stopped it", ["Retry", "Edit"])
    page.press("Edit")
    assert (page.draft, page.texts(".user")) == (CODE + "\n\na draft", [])


def test_a_refused_message_says_why_and_stays_out_of_later_requests(page):
    page.steer(temperature=-1)
    page.say("refused")
    assert re.match(r"Not sent: .*temperature", page.status)
    page.steer(max_tokens=1)
    page.say("next")
    assert (page.requests[-1], page.texts(".unsent .user")) == (["next"], ["refused"])


def test_a_double_click_sends_once_and_a_space_does_not_stop(page):
    from selenium.webdriver import ActionChains

    page.steer(**ENDLESS)
    page.paste("once")
    ActionChains(page.browser, 0).double_click(page["#send"]).send_keys(" x").perform()
    page.until(lambda: re.search(r"\d\d evictions", page["#cache"].text))
    assert (page.requests, page.draft, page["#send"].text) == ([["once"]], " x", "Stop")
    page.press("Stop")
    assert (page.status, page.draft) == ("Stopped", " x")
    assert re.fullmatch(r"[1-9]\d* tokens/s", page["#rate"].text)
    assert float(page["#fill"].get_attribute("value")) > 0.5
    assert page["#forgotten"].text.startswith("More may be forgotten")
    assert len(page.texts(".assistant.cut")) == 1


def test_the_enter_that_ends_a_composition_does_not_send(page):
    page.paste("a")
    page.devtools("Input.imeSetComposition", text="にほ", selectionStart=2, selectionEnd=2)
    page.devtools("Input.dispatchKeyEvent", type="rawKeyDown", key="Enter", windowsVirtualKeyCode=13)
    page.devtools("Input.insertText", text="日本")
    page.devtools("Input.dispatchKeyEvent", type="rawKeyDown", key="Enter", windowsVirtualKeyCode=229)  # as Safari's
    assert (page.draft, page.texts(".user")) == ("a日本", [])
    page.say("")
    assert page.requests == [["a日本"]]


def test_an_answer_that_the_limit_or_the_connection_cut_says_so(page, relay, server):
    page.say("short")
    assert "token limit" in page.status
    page.steer(**ENDLESS)
    page.start("long")
    page.until(lambda: len(page.texts(".assistant")) == 2)
    relay.lead_to(server)
    page.settle()
    assert page.status == "The answer broke off: the connection to the server was lost"
    page.steer(**saying("whole"))
    page.press("Retry")
    page.settle()
    assert page.requests[-1] == page.requests[-2]
    assert (page.texts(".user"), page.texts(".assistant")[1:]) == (["short", "long"], ['"whole"'])


def test_a_reload_keeps_the_chat_the_draft_and_an_answer_under_way(page, relay):
    page.steer(**ENDLESS)
    page.start("first")
    page.paste(CODE)
    [written] = page.until(lambda: page.texts(".assistant"))
    page.browser.refresh()
    [kept] = page.texts(".assistant")
    assert kept.startswith(written) and page.status.startswith("The answer broke off")
    assert page.draft == CODE
    relay.flowing.clear()
    page.start("")
    assert page.until(lambda: page.requests) == [["first", kept, CODE]]
    page.browser.refresh()
    assert (page.texts(".unsent .user"), page.draft) == ([CODE], "")


def test_a_new_chat_keeps_the_old_one_until_it_is_deleted(page):
    page.steer(**ENDLESS)
    page.start("old")
    page.until(lambda: page.texts(".assistant"))
    page.paste("its draft")
    page.press("New chat")
    assert (page.texts(".turn"), page.draft) == ([], "")
    page.steer(max_tokens=1)
    page.say("new")
    assert page.requests[-1] == ["new"]
    page["#chats option:last-child"].click()
    assert (page.texts(".user"), page.status, page.draft) == (["old"], "Stopped", "its draft")
    page.press("Delete")
    page.browser.switch_to.alert.accept()
    page.browser.refresh()
    assert page.texts("#chats option") == ["Empty chat", "new"]


def test_two_tabs_in_one_chat_lose_nothing(page):
    first = page.browser.current_window_handle
    page.say("shared")
    page.paste("one")
    second = page.open_tab()
    page["#chats option:last-child"].click()
    page["#text"].clear()
    page.say("two")
    page.browser.switch_to.window(first)
    page.until(lambda: len(page.texts("#chats option")) == 2)
    page.browser.refresh()
    assert (page.texts(".user"), page.draft) == (["shared"], "one")
    page.say("")
    page.browser.switch_to.window(second)
    page.browser.refresh()
    assert page.texts(".user") == ["shared", "two"]


def test_full_storage_is_said_and_saving_resumes_with_room(page):
    fill = "for (let size = 1 << 23; size; size >>= 1) try { localStorage[size] = 'x'.repeat(size) } catch {}"
    page.run(fill)
    page.say("kept in the page")
    assert page["#unsaved"].is_displayed()
    assert page.run("return !dispatchEvent(new Event('beforeunload', {cancelable: true}))")
    page.press("New chat")
    page.browser.switch_to.alert.dismiss()
    page.run("localStorage.removeItem(1 << 22)")
    page.paste("a draft")
    assert not page["#unsaved"].is_displayed()
    page.browser.refresh()
    assert (page.texts(".user"), page.draft) == (["kept in the page"], "a draft")


def test_the_page_works_with_storage_turned_off(page):
    refuse = "{get() { throw new DOMException('denied', 'SecurityError') }}"
    page.open_tab(f"Object.defineProperties(window, {{localStorage: {refuse}, sessionStorage: {refuse}}})")
    page.steer(max_tokens=3, **LETTERS)
    page.say("hello")
    assert len(page.texts(".assistant")) == 1 and page["#unsaved"].is_displayed()


def test_messages_that_the_model_forgot_are_marked(page, server):
    page.say("a" * 10)
    assert page.texts(".gone, .cut") == [] and not page["#forgotten"].is_displayed()
    page.say("b" * 10)
    page.say("c" * 150)
    page.browser.refresh()
    texts = page.texts(".user, .assistant")
    messages = [{"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(texts[:-1])]
    reply = server.client.chat.completions.create(model="any", messages=messages, max_tokens=3, extra_body=LETTERS)
    assert reply.forgotten["messages"] and reply.forgotten["cut"]
    assert page.texts(".gone") == [texts[index] for index in reply.forgotten["messages"]]
    assert page.texts(".cut") == [texts[index] for index in reply.forgotten["cut"]]
    assert set(page.texts(".gone + .note")) == {"Gone from the model's memory"}
    assert set(page.texts(".cut + .note")) == {"Partly gone from the model's memory"}
    assert f"forgotten {reply.forgotten['tokens']} tokens" in page["#forgotten"].text


def test_a_phone_fits_the_page_and_types_new_lines(page):
    page.devtools("Emulation.setDeviceMetricsOverride", width=360, height=640, deviceScaleFactor=1, mobile=True)
    page.devtools("Emulation.setTouchEmulationEnabled", enabled=True)
    page["#text"].send_keys("one\n")
    page.paste("w" * 80)
    assert page.draft == "one\n" + "w" * 80
    page.press("Send")
    page.settle()
    wide = f"```\n{'code ' * 40}\n```\n{'|cell' * 30}\n{'|-' * 30}"
    page.run("document.querySelector('.assistant').append(...markdown(arguments[0]))", wide)
    page.run("document.getElementById('model').options[0].text = 'a-long-name/'.repeat(9)")
    assert len(page.texts("#log pre, #log table")) == 2
    widths = "[document.documentElement, document.getElementById('log')].map(e => [e.scrollWidth, e.clientWidth])"
    document, log = page.run(f"return {widths}")
    assert document == [360, 360] and log[0] == log[1]


MARKDOWN = [
    "# Title\n\nSome *light*, **bold**, ***both*** and ~~struck~~ text,\nwith `a < b` and `` ` ``.\n\n---\n### End",
    "Title\n=====\nBelow\n---",
    "**bold with *light* inside**, *light with **bold***, **Note:** this, and __this__ _too_",
    "snake_case_name, 2 * 3 * 4, a lone ` tick, \\*escaped\\*, **unclosed, ~5 and [not a link]",
    "`**not bold**` and **`code`**",
    "```python\n    def f():\n\treturn '<b>' * 2\n\n# not a heading\n```\nafter",
    "````\n```\ninner\n```\n````\n~~~\ntildes\n~~~",
    "Still being written:\n```c\nint main() {",
    "Text\n\n    indented\n      code\n\nmore",
    "Steps:\n1. one\n2. two\n   - inner\n   - more\n     1. deep\n3. three\nlazy\n\nAfter",
    "3. three\n\n   ```sh\n   ls\n     -l\n   ```\n\n4. four\n\n* star\n* * *",
    "> quoted\n> > twice\n>\n> - item\n\nplain",
    "Sizes:\n\n| a | *b* |\n|---|--:|\n| `x \\| y` | 2 |\n\nafter",
    "[text **bold**](https://example.com/a_(b)), <http://example.com/x> and [mail](mailto:a@example.com)",
    "<script>alert(1)</script> <b onclick=x>text</b>",
]
SHAPE = """
const shape = (node) => {
  if (node.nodeType === Node.TEXT_NODE) return node.data.trim() ? [node.data.replace(/^\\n|\\n$/g, "")] : [];
  const children = [...node.childNodes].flatMap(shape);
  if (node.matches("li > p")) return children;
  return [[node.localName, node.getAttribute("href"), node.start ?? null, ...children]];
};
"""


def test_markdown_has_the_structure_that_markdown_it_gives(page):
    from markdown_it import MarkdownIt

    oracle = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    ours = "const root = element('body', markdown(text)); root.normalize(); return shape(root)"
    shapes = page.run(f"{SHAPE} return arguments[0].map(text => {{ {ours} }})", MARKDOWN)
    page.browser.get("about:blank")  # the page's own policy forbids parsing HTML
    theirs = "shape(new DOMParser().parseFromString(html, 'text/html').body)"
    assert shapes == page.run(f"{SHAPE} return arguments[0].map(html => {theirs})", list(map(oracle.render, MARKDOWN)))


def test_markdown_loads_nothing_and_links_only_to_safe_schemes(page):
    refused = "[a](javascript:alert(1)) [b](JaVaScRiPt:x) [c](data:text/html,x) [d](/metrics) <javascript:x> ![e](x)"
    linked = f"![picture]({page.url}/p.png) (see {page.url}/bare). [{page.url}/shown]({page.url}/real)"
    page.run("document.getElementById('log').append(...markdown(arguments[0]))", f"{refused}\n\n{linked}")
    assert page.texts("#log p")[0] == refused
    found = page.run("return [...document.querySelectorAll('#log p *')].map(e => [e.localName, e.href, e.rel])")
    assert found == [["a", f"{page.url}/{path}", "noopener noreferrer"] for path in ("p.png", "bare", "real")]


def test_long_and_deep_markdown_ends_and_stays_shallow(page):
    """At this length a quadratic step would outlast the driver's patience, and recursion would overflow the stack."""
    runs = ["*a ", "[", "[a](", "> ", "- ", "`a`` ", "<http://", " ", "-", "`", "_a* ", "|", "\n"]
    texts = [run * (300_000 // len(run)) + "x" for run in runs] + ["*a " * 50_000 + "a* " * 50_000]
    depth = "const depth = (e) => 1 + [...e.children].reduce((most, child) => Math.max(most, depth(child)), 0);"
    depths = page.run(f"{depth} return arguments[0].map(text => depth(element('div', markdown(text))))", texts)
    assert 10 < max(depths) < 20
