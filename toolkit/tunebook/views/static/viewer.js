// Enlarges a sample on a click. Widgets and the report share it.

const SMALLEST_SIDE = 384; // a smaller picture is enlarged by a whole factor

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

  function put(node) {
    stage.replaceChildren(node);
    size.textContent = "";
    if (node.tagName === "VIDEO") Object.assign(node, { muted: true, controls: true });
    if (node.tagName !== "IMG") return;
    const [width, height] = ["width", "height"].map((key) => Number(node.getAttribute(key)));
    const factor = Math.max(Math.floor(SMALLEST_SIDE / Math.max(width, height)), 1);
    node.style.width = `${width * factor}px`;
    size.textContent = `${width} × ${height}` + (factor > 1 ? `, enlarged ${factor}×` : "");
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
  dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
  dialog.addEventListener("close", () => dialog.remove());
  root.append(dialog);
  show();
  dialog.showModal();
}
