// Filters the options of a review that has more options than digit keys. Enter submits the best match.

const filterInput = document.querySelector("#option-filter");
const buttons = [...document.querySelectorAll(".options button")];
const normalizeText = (text) => text.toLowerCase().replaceAll("_", " ").trim();
let bestMatch;

filterInput?.addEventListener("input", () => {
  const query = normalizeText(filterInput.value);
  for (const button of buttons) {
    button.hidden = !query.split(/\s+/).every((term) => normalizeText(button.textContent).includes(term));
  }
  const matches = query ? buttons.filter((button) => !button.hidden) : [];
  bestMatch = matches.find((button) => normalizeText(button.ariaLabel) === query) ?? matches[0];
  for (const button of buttons) button.classList.toggle("best-match", button === bestMatch);
  bestMatch?.scrollIntoView({ block: "nearest" });
});

filterInput?.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.repeat && !event.isComposing) bestMatch?.click();
});
