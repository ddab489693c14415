// When a slider changes, fetches the page and replaces its `data-live` elements. The server computes the verdicts.

const form = document.querySelector(".sliders");
const buildUrl = () => `${form.action}?${new URLSearchParams(new FormData(form))}`;
let isFetching = false;

function enforceThresholdOrder(changedSlider) {
  const { no_below: lowerSlider, yes_above: upperSlider } = form.elements;
  if (lowerSlider && lowerSlider.valueAsNumber > upperSlider.valueAsNumber) {
    (changedSlider === lowerSlider ? upperSlider : lowerSlider).value = changedSlider.value;
  }
}

function showError(message) {
  document.getElementById("charts").replaceChildren();
  document.getElementById("result").textContent = message;
}

async function loadPreview(url) {
  const response = await fetch(url);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok) return showError((page.getElementById("error-message") ?? page.body).textContent);
  for (const element of page.querySelectorAll("[data-live]")) {
    document.getElementById(element.id).replaceChildren(...element.childNodes);
  }
}

// Requests are sequential, so that a stale response never overwrites a newer one.
async function refreshPreview() {
  if (isFetching) return;
  isFetching = true;
  for (let loadedUrl; loadedUrl !== buildUrl(); ) {
    loadedUrl = buildUrl();
    await loadPreview(loadedUrl).catch(() => showError("The viewer has stopped. Start it again with adjudge view."));
  }
  isFetching = false;
  history.replaceState(null, "", buildUrl());
}

form.addEventListener("input", (event) => {
  enforceThresholdOrder(event.target);
  for (const slider of form.querySelectorAll("[type=range]")) {
    document.getElementById(`${slider.id}-value`).textContent = +slider.valueAsNumber.toFixed(4);
  }
  refreshPreview();
});
