// Updates the status page in place, preserving the focus, the selection and the scroll position.
const REFRESH_INTERVAL_MS = 5000;
const REQUEST_TIMEOUT_MS = 20000;
const OBJECT_URL_LIFETIME_MS = 20000;

// Browsers refuse to fetch a URL that contains credentials, which the page's own URL may do.
function fetchWithoutUrlCredentials(url, options) {
  return fetch(location.origin + url.pathname + url.search, options);
}

// Scroll anchoring holds the first visible element in place, which can move the focused one.
// At the top of the page no correction is made, so that new problems there stay visible.
function preserveFocusPosition(updatePage) {
  const focusedElement = document.activeElement;
  const { top, bottom } = focusedElement.getBoundingClientRect();
  const shouldCorrectScroll =
    focusedElement !== document.body && scrollY > 0 && bottom > 0 && top < innerHeight;
  updatePage();
  if (shouldCorrectScroll && focusedElement.isConnected) {
    scrollBy(0, focusedElement.getBoundingClientRect().top - top);
  }
}

async function fetchMainElement() {
  const signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
  const response = await fetchWithoutUrlCredentials(location, { signal });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const main = page.querySelector("main");
  if (!main) throw new Error(`The response (HTTP ${response.status}) has no <main> element.`);
  return main;
}

async function refreshPage() {
  const staleWarning = document.getElementById("stale");
  try {
    if (document.hidden) return;
    const newMain = await fetchMainElement();
    // An element with data-preserve holds client-side state, such as a download in progress.
    const callbacks = { beforeNodeMorphed: (node) => !node.hasAttribute?.("data-preserve") };
    preserveFocusPosition(() => {
      Idiomorph.morph(document.querySelector("main"), newMain, { callbacks });
    });
    staleWarning.hidden = true;
  } catch {
    staleWarning.hidden = false;
  } finally {
    setTimeout(refreshPage, REFRESH_INTERVAL_MS);
  }
}

async function downloadExport(link) {
  const output = link.parentElement.querySelector("output");
  link.ariaBusy = "true";
  output.value = output.dataset.busy;
  try {
    const response = await fetchWithoutUrlCredentials(link);
    if (!response.ok) {
      output.value = response.status === 500 ? output.dataset.failed : await response.text();
      return;
    }
    const anchor = document.createElement("a");
    anchor.download = response.headers.get("content-disposition").split('"')[1];
    anchor.href = URL.createObjectURL(await response.blob());
    anchor.click();
    setTimeout(() => URL.revokeObjectURL(anchor.href), OBJECT_URL_LIFETIME_MS);
    output.value = "";
  } catch {
    output.value = output.dataset.failed;
  } finally {
    link.ariaBusy = null;
  }
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a.download");
  if (!link) return;
  event.preventDefault();
  if (!link.ariaBusy) downloadExport(link);
});
setTimeout(refreshPage, REFRESH_INTERVAL_MS);
