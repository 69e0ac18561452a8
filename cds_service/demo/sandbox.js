// Block a second submit while the first is in flight: it would sign an order or post an EEG twice.
let isSubmitting = false;
addEventListener("submit", (event) => {
  if (isSubmitting) event.preventDefault();
  isSubmitting = true;
});
addEventListener("pageshow", () => (isSubmitting = false));
window.navigation?.addEventListener("navigateerror", () => (isSubmitting = false));

// A browser prints only the visible part of an iframe, so print a copy of the app's page instead.
const frame = document.querySelector("iframe");
addEventListener("beforeprint", () => {
  if (!frame) return;
  const copy = Object.assign(document.createElement("div"), { className: "sheet" });
  copy.append(...document.importNode(frame.contentDocument.body, true).children);
  document.body.append(copy);
});
addEventListener("afterprint", () => document.querySelector("div.sheet")?.remove());
