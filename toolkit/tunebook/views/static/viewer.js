// Enlarges a sample on a click. Widgets and the report share it.

function element(name, className = "", text = "") {
  return Object.assign(document.createElement(name), { className, textContent: text });
}

// `kernel`, if there is one, has `isGone()`, `isAnswering()` and `enlarged(row, step)`. The last
// promises the HTML of a sample at any step, exactly as it was drawn.
function enlargeOnClick(root, kernel) {
  root.addEventListener("click", (event) => {
    const sample = event.target.closest(".tb-sample");
    if (sample) openViewer(root, sample, kernel);
  });
}

function openViewer(root, first, kernel) {
  const gallery = first.closest(".tb-gallery");
  const hasSteps = "step" in first.dataset;
  const samples = () => [...gallery.querySelectorAll(".tb-sample")];
  const numbers = (key) => [...new Set(samples().map((each) => Number(each.dataset[key])))];
  const place = hasSteps
    ? { row: Number(first.dataset.row), step: Number(first.dataset.step) }
    : { index: samples().indexOf(first) };

  const dialog = element("dialog", "tb-viewer");
  const [bar, stage] = [element("div", "tb-row"), element("div", "tb-stage")];
  const [title, size] = [element("b", "tb-title"), element("span", "tb-size")];
  const noun = hasSteps ? "step" : "picture";
  for (const [text, label, action] of [
    ["←", `Previous ${noun}`, () => move(-1, 0)],
    ["→", `Next ${noun}`, () => move(1, 0)],
    ["Close", "Close", () => dialog.close()],
  ]) {
    bar.append(Object.assign(element("button", "", text), { ariaLabel: label, onclick: action }));
  }
  bar.append(title, size);
  dialog.append(bar, stage);
  dialog.dataset.lmSuppressShortcuts = "true"; // or JupyterLab takes the arrow keys
  // A widget may be in a frame that is as tall as all its output, as on Colab.
  if (innerHeight > screen.height) dialog.style.maxHeight = `${0.75 * screen.height}px`;

  let isActualSize = false; // which a click chooses, for a picture that is larger than the window
  function fit() {
    const node = stage.querySelector("img, video");
    const width = node?.videoWidth ?? Number(node?.getAttribute("width"));
    const height = node?.videoHeight ?? Number(node?.getAttribute("height"));
    if (!width) return;
    const room = Math.min(stage.offsetWidth / width, stage.offsetHeight / height);
    // A whole factor keeps the pixels of a tiny picture equal in size.
    let factor = room > 1 && node.matches(".tb-pixels") ? Math.floor(room) : room;
    const canZoom = room < 1 && node.tagName === "IMG";
    if (canZoom && isActualSize) factor = 1;
    node.style.width = `${Math.floor(width * factor)}px`;
    node.style.cursor = canZoom ? (isActualSize ? "zoom-out" : "zoom-in") : "";
    node.onclick = canZoom ? toggleActualSize : null;
    size.textContent = `${width} × ${height}, at ${Math.round(100 * factor)}%`;
  }

  function toggleActualSize() {
    isActualSize = !isActualSize;
    fit();
    stage.scrollTo(
      (stage.scrollWidth - stage.clientWidth) / 2,
      (stage.scrollHeight - stage.clientHeight) / 2,
    );
  }

  function put(node) {
    stage.replaceChildren(node);
    size.textContent = "";
    if (node.tagName === "VIDEO")
      Object.assign(node, { muted: true, controls: true, onloadedmetadata: fit });
    fit();
  }

  let shown = 0;
  async function show() {
    const turn = ++shown;
    const row = samples().filter((each) => Number(each.dataset.row) === place.row);
    const own = hasSteps
      ? row.find((each) => Number(each.dataset.step) === place.step)
      : samples()[place.index];
    const label = (own ?? row[0] ?? first).ariaLabel;
    const name = hasSteps ? `Step ${place.step.toLocaleString("en")}: ${label}` : label;
    // A busy kernel is asked too. Its answer takes the place of the small still when it comes.
    const hasKernel = hasSteps && kernel && !kernel.isGone();
    title.textContent = own || !hasKernel ? name : `Fetching step ${place.step}…`;
    if (own) put(own.firstElementChild.cloneNode(true));
    else if (!hasKernel) put(element("span", "tb-text", "This was not sampled at this step."));
    if (!hasKernel) return;
    const holder = element("div");
    holder.innerHTML = await kernel.enlarged(place.row, place.step);
    if (turn !== shown) return;
    title.textContent = name;
    put(holder.firstElementChild);
  }

  function next(list, now, by) {
    const beyond = list.filter((each) => (each - now) * by > 0);
    return beyond.at(by > 0 ? 0 : -1) ?? now;
  }

  function move(across, down) {
    if (hasSteps) {
      const steps = kernel?.isAnswering() ? JSON.parse(gallery.dataset.steps) : numbers("step");
      place.step = next(
        steps.sort((a, b) => a - b),
        place.step,
        across,
      );
      place.row = next(numbers("row"), place.row, down);
    } else {
      place.index = next([...samples().keys()], place.index, across + down);
    }
    show();
  }

  const arrows = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
  dialog.addEventListener("keydown", (event) => {
    event.stopPropagation();
    if (!arrows[event.key]) return;
    event.preventDefault();
    move(...arrows[event.key]);
  });
  dialog.addEventListener("click", ({ target }) => {
    if (target === dialog || target === stage) dialog.close();
  });
  const resizing = new ResizeObserver(fit);
  resizing.observe(stage, { box: "border-box" });
  dialog.addEventListener("close", () => {
    resizing.disconnect();
    dialog.remove();
  });
  root.append(dialog);
  show();
  dialog.showModal();
}
