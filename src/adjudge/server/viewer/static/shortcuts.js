// Keyboard shortcuts. `data-shortcut` binds a key to a link, button or field. j and k move the focus among `data-row`s.

const getShortcutElements = () => [...document.querySelectorAll("[data-shortcut]")];
const createTextElement = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });

function moveFocus(offset) {
  const rows = [...document.querySelectorAll("[data-row]")];
  rows[Math.max(0, rows.indexOf(document.activeElement) + offset)]?.focus();
}

function findAction(key) {
  const target = getShortcutElements().find((element) => element.dataset.shortcut === key);
  if (target) return () => (target.matches("input, select") ? target.focus() : target.click());
  if (key === "j" || key === "k") return () => moveFocus(key === "j" ? 1 : -1);
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input:not([type=range]), select, textarea")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  // Key auto-repeat must not submit reviews for unread rows.
  if (event.repeat && !"jk".includes(event.key)) return;
  const action = findAction(event.key);
  if (action) {
    event.preventDefault();
    action();
  }
});

for (const element of getShortcutElements()) {
  const term = document.createElement("dt");
  term.append(createTextElement("kbd", element.dataset.shortcut));
  const description = element.ariaLabel || element.title || element.textContent;
  document.querySelector("#shortcuts dl").append(term, createTextElement("dd", description));
  element.ariaKeyShortcuts = element.dataset.shortcut;
}
