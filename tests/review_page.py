"""A page object for the review page."""

from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

_MEASURE_COLOR = """
const [selector, color, callback] = arguments;
requestAnimationFrame(() => {
  const canvas = document.querySelector(selector);
  const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
  const columns = [];
  for (let pixel = 0; pixel < pixels.length / 4; pixel++) {
    if (color.every((value, channel) => Math.abs(pixels[4 * pixel + channel] - value) < 25)) {
      columns.push((pixel % canvas.width) / canvas.width);
    }
  }
  columns.sort((first, second) => first - second);
  const [left = 0, right = 0] = [columns.at(0), columns.at(-1)];
  callback({ count: columns.length, x: (left + right) / 2, width: right - left });
});
"""


class ReviewPage:
    def __init__(self, browser):
        self.browser = browser

    def open_url(self, url):
        self.browser.get(url)
        return self

    def find_all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def get_texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((element) => element.textContent)"
        return self.browser.execute_script(script, selector)

    def get_text(self, selector):
        return self.get_texts(selector)[0]

    def get_captions(self):
        return self.get_texts("#panes figcaption")

    def get_measurements(self):
        return dict(zip(self.get_texts("#side-panel dt"), self.get_texts("#side-panel dd"), strict=True))

    def wait_until(self, condition):
        return WebDriverWait(self.browser, 30, 0.05).until(lambda _: condition())

    def wait_for_case(self):
        self.wait_until(lambda: self.find_all("body[aria-busy=false]") and not self.find_all("#panes .loading"))
        return self

    def wait_until_saved(self):
        self.wait_until(lambda: self.find_all("#save-state.saved"))
        return self

    def press_keys(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()
        return self.wait_for_case()

    def drag_pointer(self, *offsets, pane_index=0):
        """`offsets` are (x, y) from the pane's centre. A single one is a click."""
        canvas = self.find_all("#panes canvas")[pane_index]
        actions = ActionChains(self.browser, duration=0).move_to_element_with_offset(canvas, *offsets[0])
        actions.click_and_hold()
        for offset in offsets[1:]:
            actions.move_to_element_with_offset(canvas, *offset)
        actions.release().perform()
        return self

    def measure_color(self, color, selector="#panes canvas"):
        """Return the `count` of a canvas's pixels with an RGB `color`, and their centre `x` and `width` from 0 to 1."""
        return self.browser.execute_async_script(_MEASURE_COLOR, selector, color)

    def fits_viewport(self):
        script = "const root = document.documentElement; return [root.scrollWidth, root.scrollHeight]"
        width, height = self.browser.execute_script(script)
        viewport_width, viewport_height = self.browser.execute_script("return [innerWidth, innerHeight]")
        return width <= viewport_width and height <= viewport_height

    def get_errors(self):
        return [entry["message"] for entry in self.browser.get_log("browser") if entry["level"] == "SEVERE"]
