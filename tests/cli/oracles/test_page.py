"""The chat page, in Chromium."""

import os
import re
import shutil

import pytest

from support.serving import serving

pytestmark = pytest.mark.oracle

MARKUP = "<img src=x onerror=\"document.title='hacked'\"><b>bold</b>"


@pytest.fixture
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location, driver = shutil.which("chromium") or "", shutil.which("chromedriver")
    assert options.binary_location and driver, "install chromium and chromedriver"
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    for flag in ["--headless", "--disable-gpu", "--no-first-run", *quiet, *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield running


def test_a_chat_shows_text_as_text_and_the_cache_evicting(browser, bundle):
    from selenium.webdriver.support.ui import WebDriverWait

    def element(selector):
        return browser.find_element("css selector", selector)

    def say(text, **extra):  # `extra` joins the page's request, to steer the tiny model
        script = "const real = window.real ??= fetch, extra = arguments[0]; window.fetch = (url, o) =>"
        browser.execute_script(
            script + " real(url, {...o, body: JSON.stringify({...JSON.parse(o.body), ...extra})})", extra
        )
        element("#text").send_keys(text + "\n")

    with serving(bundle, "-c", 128, "-t", 1, "--api-key", "open") as server:
        wait = WebDriverWait(browser, 60, 0.05).until
        browser.get(server.url)
        wait(lambda _: element("#key").is_displayed())
        element("#key").send_keys("open\t")
        wait(lambda _: element("#model option"))

        say(MARKUP, response_format={"type": "json_schema", "json_schema": {"schema": {"const": "<i>x</i><br>"}}})
        wait(lambda _: element(".assistant").text == '"<i>x</i><br>"' and element("#send").text == "Send")
        assert element(".user").text == MARKUP
        assert browser.find_elements("css selector", "#log div *") == []
        assert re.fullmatch(r"cache \d+ / 128, 0 evictions", element("#cache").text)

        say("go on", ignore_eos=True, max_tokens=50_000, logit_bias=dict.fromkeys([32, *range(97, 123)], 30))
        wait(lambda _: re.search(r"\d\d evictions", element("#cache").text))
        element("#send").click()  # now the stop button
        wait(lambda _: element("#send").text == "Send")
        assert re.fullmatch(r"[1-9]\d* tokens/s", element("#rate").text)
        assert float(element("#fill").get_attribute("value")) > 0.5
        fetched = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
        assert {url.removeprefix(server.url) for url in fetched} == {"/v1/models", "/v1/chat/completions"}
