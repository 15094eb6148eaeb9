"""The Studio's frame rate while a node is dragged, with 200 nodes and 400 edges, all in view.

usage: python -m benchmarks.canvas [SECONDS]

The peer is the same drag on the four-node starter, which shows what this machine's browser can do at all.
"""

import asyncio
import math
import statistics
import sys
import time
from itertools import pairwise

from playwright.async_api import async_playwright

from protolink_studio.blueprint import starter_blueprint
from protolink_studio.server import create_app, listen
from tests.studio.chromium import launch
from tests.studio.making import largest

# Notes the time of each frame in which the node is somewhere new, so that idle frames do not count.
RECORD = """node => {
  window.moves = [];
  let last = node.style.transform;
  const frame = (now) => {
    if (node.style.transform !== last) moves.push(now);
    last = node.style.transform;
    requestAnimationFrame(frame);
  };
  requestAnimationFrame(frame);
}"""


async def drag(browser, document, node_id, seconds):
    """The frames a second, and the 95th percentile of a frame's length in milliseconds."""
    async with listen(create_app(document=document), 0, "studio") as url:
        page = await browser.new_page(viewport={"width": 1600, "height": 900})
        await page.goto(url)
        await page.locator(".health", has_text="Valid").wait_for()
        node = page.locator(f"[data-node={node_id}]")
        box = await node.bounding_box()
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        await page.mouse.move(x, y)
        await page.mouse.down()
        await node.evaluate(RECORD)
        # A mouse reports 125 times a second, whether or not the page keeps up.
        start, sent = time.monotonic(), []
        while (now := time.monotonic() - start) < seconds:
            sent.append(asyncio.create_task(page.mouse.move(x + 150 * math.sin(3 * now), y + 100 * math.sin(2 * now))))
            await asyncio.sleep(0.008)
        await asyncio.gather(*sent)
        gaps = [b - a for a, b in pairwise(await page.evaluate("moves"))]
        await page.close()
    return 1000 / statistics.mean(gaps), statistics.quantiles(gaps, n=20)[-1]


async def main(seconds):
    cases = [
        ("the starter", starter_blueprint().to_json(), "assistant"),
        ("200 nodes, an agent with 5 edges", largest(), "a9-1"),
        ("200 nodes, a tool with 12 edges", largest(), "t10"),
    ]
    async with async_playwright() as playwright, await launch(playwright) as browser:
        results = [await drag(browser, document, node_id, seconds) for _, document, node_id in cases]
    for (name, *_), (rate, slow) in zip(cases, results, strict=True):
        print(f"{name:34} {rate:5.1f} frames/s  p95 {slow:5.1f} ms  {rate / results[0][0]:.2f} of the starter's rate")


if __name__ == "__main__":
    asyncio.run(main(float(sys.argv[1]) if len(sys.argv) > 1 else 4))
