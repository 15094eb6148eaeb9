import { iconButton } from "../ui/components.js";
import { h } from "../ui/dom.js";
import { keepUnsent, recallUnsent } from "../ui/unsent.js";
import { newId } from "./conversations.js";

/**
 * A box for a prompt. A prompt that fails to go stays in it, and goes again under the same id, so never twice.
 * @param {string} label @param {(prompt: string, id: string) => Promise<void>} send
 * @param {() => string} place Under which name its text is kept until it is sent. @param {Element} [before]
 */
export function composer(label, send, place, before) {
  const input = h("textarea", { rows: 1, placeholder: label, "aria-label": label });
  const unsent = recallUnsent(place());
  let id = unsent?.id ?? newId();
  input.value = unsent?.text ?? "";
  const submit = iconButton(
    "send",
    "Send",
    async () => {
      if (!input.value.trim() || input.readOnly) return;
      input.readOnly = true;
      const from = place();
      try {
        await send(input.value, id);
        if (recallUnsent(from)?.id === id) keepUnsent(from);
        [input.value, id] = ["", newId()];
      } finally {
        input.readOnly = false;
        input.focus();
      }
    },
    "Enter",
  );
  submit.classList.replace("quiet", "primary");
  const oninput = () => {
    id = newId();
    keepUnsent(place(), input.value && { text: input.value, id });
  };
  const element = h("div", { class: "composer", oninput }, before, input, submit);
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    submit.click();
  });
  return { element, input };
}
