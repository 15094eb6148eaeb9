import { h } from "./dom.js";

const STRING = /"(?:[^"\\\n]|\\.)*"/.source;
const NUMBER = /(?<number>\b(?:\d[\d_.]*|True|False|None|true|false|null)\b)/.source;
const KEYWORDS =
  "and|as|async|await|class|def|elif|else|except|finally|for|from|if|import|in|is|lambda|not|or|raise|return|try|while|with|yield";
const TOKENS = {
  json: new RegExp(`(?<keyword>${STRING}(?=:))|(?<string>${STRING})|${NUMBER}`, "g"),
  python: new RegExp(
    `(?<comment>#.*)|(?<string>"""[^]*?"""|${STRING}|'(?:[^'\\\\\\n]|\\\\.)*')|(?<keyword>\\b(?:${KEYWORDS})\\b|@[\\w.]+)|${NUMBER}`,
    "g",
  ),
};
const MAX_COLOURED = 100_000;

/** A block of code, coloured unless it is very long. @param {string} text @param {keyof typeof TOKENS} [language] */
export function codeBlock(text, language) {
  const block = h("pre", { class: "code", tabindex: 0 });
  let end = 0;
  for (const match of language && text.length < MAX_COLOURED ? text.matchAll(TOKENS[language]) : []) {
    const kind = Object.keys(match.groups ?? {}).find((name) => match.groups?.[name]);
    block.append(text.slice(end, match.index), h("span", { class: `code-${kind}` }, match[0]));
    end = match.index + match[0].length;
  }
  block.append(text.slice(end));
  return block;
}
