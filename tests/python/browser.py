"""The chat page in headless Chromium. Only `make test-all` installs what this imports."""

import os
import shutil
from contextlib import contextmanager

from program import TIMEOUT
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

# Keeps every request that the page makes, and lets a test rewrite the streams that come back.
WATCH_REQUESTS = """
window.sent = [];
const realFetch = window.fetch;
window.fetch = async (path, options) => {
  const body = options.body && JSON.parse(options.body);
  if (body) sent.push(body);
  const response = await realFetch(path, options);
  const rewrite = window.rewrite;
  return body?.logprobs && rewrite ? new Response(rewrite(await response.text())) : response;
};
"""


class ChatPage:
    keys = Keys

    def __init__(self, driver):
        self.driver = driver

    def open(self, url, width=1100, height=760, dark=False):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [scheme]})
        self.driver.get(url)
        self.run(WATCH_REQUESTS)
        self.wait_for("#model:not(:empty), dialog[open]")
        return self

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def last(self, selector):
        return self.all(selector)[-1]

    def text(self, selector):
        return self.last(selector).get_property("textContent")

    def wait_for(self, selector):
        WebDriverWait(self.driver, TIMEOUT, 0.05).until(lambda _: self.all(selector), selector)

    @property
    def focused(self):
        return self.driver.switch_to.active_element

    def press(self, *keys):
        self.focused.send_keys(*keys)

    def hover(self, element):
        webdriver.ActionChains(self.driver).move_to_element(element).perform()

    def set(self, **settings):
        if not self.last("#settings").is_displayed():
            self.last("#toggle-settings").click()
        for name, value in settings.items():
            self.last(f"[name={name}]").clear()
            self.last(f"[name={name}]").send_keys(str(value))

    def send(self, message):
        self.last("#message").send_keys(message, Keys.ENTER)

    def settle(self):
        self.wait_for("#stop[hidden]")

    def ask(self, message):
        self.send(message)
        self.settle()
        return self.text(".text") if self.all(".text") else None

    def replay(self):
        """The verdict's tone and its text."""
        self.last(".replay").click()
        self.settle()
        verdict = self.last(".verdict")
        return verdict.get_attribute("class").split()[-1], " ".join(verdict.text.split())

    def complaints(self):
        """Script errors and breaches of the content security policy since the last call."""
        log = self.driver.get_log("browser")
        return [entry["message"] for entry in log if entry["source"] != "network"]


@contextmanager
def chat_page():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    options.add_argument("--headless")
    options.add_argument("--disable-dev-shm-usage")
    options.add_argument("--no-proxy-server")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium will not start as root without it
    # With a path to the driver, Selenium does not try to download one.
    driver = shutil.which("chromedriver")
    assert driver, "chromedriver is missing; `make test-all` installs it"
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield ChatPage(browser)
