"""Drives the chat page in Chromium."""

import os
import shutil
from contextlib import contextmanager

# Records the page's chat requests, and adds fields to them, to steer a tiny model.
STEER = """
const real = fetch;
window.sent = [];
window.extra = {max_tokens: 3};
window.fetch = (url, options) => {
  if (!options.body) return real(url, options);
  sent.push(JSON.parse(options.body));
  return real(url, {...options, body: JSON.stringify({...sent.at(-1), ...extra})});
};
"""


@contextmanager
def chromium():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    driver = shutil.which("chromedriver")
    assert options.binary_location and driver, "install chromium and chromedriver"
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    for flag in ["--headless", "--disable-gpu", "--no-first-run", *quiet, *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield running


class Page:
    def __init__(self, browser, url):
        self.browser = browser
        self.url = url
        self.run = browser.execute_script

    def devtools(self, command, **parameters):
        return self.browser.execute_cdp_cmd(command, parameters)

    def open_tab(self, first=""):
        """`first` is a script that runs before the page's own."""
        self.browser.switch_to.new_window("tab")
        self.devtools("Page.addScriptToEvaluateOnNewDocument", source=STEER + first)
        self.browser.get(self.url)
        self.until(lambda: self.texts("#model option"))
        return self.browser.current_window_handle

    def until(self, condition):
        from selenium.webdriver.support.ui import WebDriverWait

        return WebDriverWait(self.browser, 30, 0.02).until(lambda _: condition())

    def __getitem__(self, selector):
        return self.browser.find_element("css selector", selector)

    def texts(self, selector):
        """Of the elements that match and are not hidden."""
        found = "[...document.querySelectorAll(arguments[0])]"
        return self.run(f"return {found}.filter(e => !e.hidden).map(e => e.textContent)", selector)

    @property
    def draft(self):
        return self["#text"].get_property("value")

    @property
    def status(self):
        """Of the last turn, without its buttons."""
        return self.run("return [...document.querySelectorAll('.status')].at(-1).firstChild?.data ?? ''")

    @property
    def requests(self):
        return self.run("return sent.map(({messages}) => messages.map(({content}) => content))")

    def paste(self, text):
        self.run("document.getElementById('text').focus()")
        self.devtools("Input.insertText", text=text)

    def steer(self, **fields):
        self.run("extra = arguments[0]", fields)

    def press(self, label):
        self.browser.find_element("xpath", f"//button[.='{label}']").click()

    def settle(self):
        self.until(lambda: self.texts("#send") == ["Send"])

    def start(self, text):
        self.paste(text)
        self["#text"].send_keys("\n")

    def say(self, text):
        self.start(text)
        self.settle()
