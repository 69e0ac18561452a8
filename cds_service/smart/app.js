// Pages are POST responses, so that neither the session handle nor an entered value appears in a URL.
// Each page stores its form in its history entry, which Back, Forward and Reload then post again.
const { appUrl, formState } = document.currentScript.dataset;
const autoSubmitForm = document.getElementById("auto-submit");

if (autoSubmitForm) {
  const savedFields = autoSubmitForm.session ? {} : (history.state ?? {});
  for (const [name, value] of Object.entries(savedFields)) {
    autoSubmitForm.prepend(Object.assign(document.createElement("input"), { type: "hidden", name, value }));
  }
  // Replace the callback's URL, which contains a used authorisation code.
  history.replaceState(Object.fromEntries(new FormData(autoSubmitForm)), "", appUrl);
  autoSubmitForm.submit();
} else if (formState) {
  const saveFormState = () => history.replaceState(JSON.parse(formState), "", appUrl + location.hash);
  saveFormState();
  addEventListener("hashchange", saveFormState);
}

// A page restored from the back/forward cache may belong to a session that has since been closed.
addEventListener("pageshow", (event) => event.persisted && location.reload());

// The browser's Print command would print the EHR's window, with only the visible part of this iframe.
document.getElementById("print")?.addEventListener("click", () => print());
