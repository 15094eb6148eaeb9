// Markdown. The server parses it, and the page makes elements of the tree, so no text is ever read as HTML.

import { api } from "../shell/api.js";
import { boot } from "../shell/boot.js";
import { codeBlock } from "../ui/code.js";
import { fill, h } from "../ui/dom.js";
import { live } from "./data.js";

/** @import { Markup } from "./types.js" */

const TAGS = new Set("p em strong s code blockquote ul ol li hr table thead tbody tr th td".split(" "));
/** One line that no parser would change. */
const PLAIN = /^(?![\d\s+-])[\p{L}\p{N} ,.;:?!'"()%+/-]*$/u;
/** The server parses no more. */
const LONGEST = 100_000;
const KEPT = 100;

/** The latest texts, or all of a snapshot's. Null for one to show as it is. @type {Map<string, Markup[] | null>} */
const parsed = new Map(boot.snapshot?.markdown ?? []);

/** @param {string} text */
export const prose = (text) => changingProse().show(text);

/** For a text that grows. It has one request under way at most, and a slow one earns a pause. */
export function changingProse() {
  const element = h("div", { class: "prose" });
  let [wanted, shown, busy] = ["", "", false];

  /** @param {string} text @param {Markup[] | null | undefined} tree */
  function draw(text, tree) {
    // Each block that is the same stays, and with it what the reader has selected.
    const blocks = tree ? tree.map(node) : [h("p", {}, text.trim())];
    for (const [index, block] of blocks.entries()) {
      const old = element.childNodes[index];
      if (!old) element.append(block);
      else if (!old.isEqualNode(block)) old.replaceWith(block);
    }
    while (element.childNodes.length > blocks.length) element.lastChild?.remove();
    shown = text;
  }

  async function catchUp() {
    busy = true;
    for (let text = ""; text !== wanted; ) {
      text = wanted;
      const start = performance.now();
      const tree = await parse(text);
      if (wanted.startsWith(text)) draw(text, tree);
      await new Promise((resolve) => setTimeout(resolve, 50 + 3 * (performance.now() - start)));
    }
    busy = false;
  }

  /** @param {string} text */
  function show(text) {
    if (text === wanted) return element;
    const goesOn = shown && text.startsWith(shown);
    wanted = text;
    if (!busy && (!live || parsed.has(text) || PLAIN.test(text))) draw(text, parsed.get(text));
    else {
      if (!goesOn) draw(text, null);
      if (!busy) catchUp();
    }
    return element;
  }
  return { show };
}

/** @param {string} text @returns {Promise<Markup[] | null>} */
async function parse(text) {
  if (text.length > LONGEST) return null;
  try {
    const tree = await api("mesh/markdown", { text });
    parsed.set(text, tree);
    if (parsed.size > KEPT) parsed.delete(parsed.keys().next().value ?? "");
    return tree;
  } catch {
    return null; // the text can still be read
  }
}

/** @param {Markup} markup @returns {Node} */
function node(markup) {
  if (typeof markup === "string") return new Text(markup);
  const { tag, children, href, title, value, align, info } = markup;
  if (tag === "pre") {
    const language = info === "json" || info === "python" ? info : undefined;
    return h("figure", {}, info && h("figcaption", {}, info), codeBlock(String(children[0]), language));
  }
  const inside = children.map(node);
  if (tag === "a") return link(href ?? "", title, inside);
  if (/^h\d$/.test(tag)) return h("p", { role: "heading", "aria-level": Number(tag[1]) + 2 }, inside);
  return h(/** @type {"p"} */ (TAGS.has(tag) ? tag : "span"), { value, "data-align": align }, inside);
}

/** A link shows where it leads, whatever its words say. @param {string} address @param {string | undefined} title @param {Node[]} words */
function link(address, title, words) {
  const url = URL.canParse(address) ? new URL(address) : undefined;
  if (!url || !["http:", "https:", "mailto:"].includes(url.protocol)) return h("span", {}, words, ` (${address})`);
  const element = h("a", { href: url.href, title, target: "_blank", rel: "noopener noreferrer" });
  const isPlain = fill(element, words).textContent === address && address.startsWith(url.origin);
  return h("span", {}, element, !isPlain && h("bdi", { class: "muted" }, ` (${url.host || url.pathname})`));
}
