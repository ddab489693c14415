// Scrolls each long text to its first highlight, without scrolling the page.

for (const container of document.querySelectorAll(".user-text.scroll-y")) {
  const highlight = container.querySelector("mark");
  if (!highlight) continue;
  const offset = highlight.getBoundingClientRect().top - container.getBoundingClientRect().top;
  container.scrollTop += offset - container.clientHeight / 3;
}
