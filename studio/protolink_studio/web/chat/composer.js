import { iconButton } from "../ui/components.js";
import { h } from "../ui/dom.js";
import { newId } from "./conversations.js";

/**
 * A box for a prompt. A prompt that fails to go stays in it, and goes again under the same id, so never twice.
 * @param {string} label @param {(prompt: string, id: string) => Promise<void>} send @param {Element} [before]
 */
export function composer(label, send, before) {
  const input = h("textarea", { rows: 1, placeholder: label, "aria-label": label });
  let id = newId();
  const submit = iconButton(
    "send",
    "Send",
    async () => {
      if (!input.value.trim() || input.readOnly) return;
      input.readOnly = true;
      try {
        await send(input.value, id);
        [input.value, id] = ["", newId()];
      } finally {
        input.readOnly = false;
        input.focus();
      }
    },
    "Enter",
  );
  submit.classList.replace("quiet", "primary");
  const element = h("div", { class: "composer", oninput: () => (id = newId()) }, before, input, submit);
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    submit.click();
  });
  return { element, input };
}
