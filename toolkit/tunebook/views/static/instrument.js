// Shows the HTML of views/instrument.py, sends it what the user does, and asks it for news.

// Milliseconds between questions: while a control awaits its answer, while a run trains, and else.
const ASK_AFTER = { waiting: 150, live: 1000, idle: 3000 };
const SILENCE = 5000; // without an answer, after which the user is told
const ANSWER_HEIGHT = 380; // pixels, which hold a row of controls and a chart or a row of pictures

// Makes `old` like `fresh` and keeps what is the same, such as the focus and a clip that plays.
function morph(old, fresh) {
  const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
  olds.slice(freshes.length).forEach((node) => node.remove());
  freshes.forEach((node, at) => {
    const twin = olds[at];
    if (!twin) return old.append(node);
    if (twin.nodeName !== node.nodeName || !node.attributes || node.matches("video, audio")) {
      if (!twin.isEqualNode(node)) twin.replaceWith(node);
      return;
    }
    if (twin.className !== node.className && twin.charts) return twin.replaceWith(node);
    for (const name of twin.getAttributeNames())
      if (!node.hasAttribute(name)) twin.removeAttribute(name);
    for (const { name, value } of node.attributes)
      if (twin.getAttribute(name) !== value) twin.setAttribute(name, value);
    if (!twin.charts) morph(twin, node);
  });
}

// Has a control show what the kernel made of it, unless the user is still typing or dragging.
function showKernelsValue(control) {
  if (control.isBeingEdited) return;
  if (control.matches("[type=checkbox], [type=radio]")) control.checked = control.defaultChecked;
  else if (control.options)
    control.selectedIndex = [...control.options].findIndex((each) => each.defaultSelected);
  else if (control.value !== control.defaultValue) control.value = control.defaultValue;
}

class Kernel {
  constructor(model, el) {
    Object.assign(this, {
      model,
      el,
      heardAt: Date.now(),
      askedAt: 0,
      awaited: 0,
      wanted: new Map(),
      pressedAt: new Map(),
    });
    model.on("change:version", () => (this.heardAt = Date.now()));
    model.on("msg:custom", (message) => {
      if (message.enlarged) return this.wanted.get(String(message.enlarged))?.(message.html);
      Object.assign(this, { heardAt: Date.now(), isAsked: false, savedVersion: message.saved });
    });
  }

  // The widget manager marks a view whose kernel has gone.
  isGone = () => this.hasFailed || this.el.classList.contains("jupyter-widgets-disconnected");
  isSilentFor = (time) => this.isAsked && Date.now() - this.askedAt > time;
  isAnswering = () => !this.isGone() && !this.isSilentFor(1500);
  isAwaited = () => this.model.get("answered") < this.awaited;

  send(message) {
    try {
      this.model.send(message);
      this.hasFailed = false;
    } catch {
      this.hasFailed = true;
    }
  }

  act(message) {
    this.awaited = Math.max(Date.now(), this.awaited + 1, this.model.get("answered") + 1);
    this.send({ ...message, time: this.awaited });
  }

  // A second press of a button counts only once the page shows what the first has done.
  press(name) {
    if (this.model.get("answered") < this.pressedAt.get(name)) return;
    this.act({ press: name });
    this.pressedAt.set(name, this.awaited);
  }

  // On Colab, what a thread of the kernel sends is lost. An answer to a question is not.
  askIfDue() {
    const gap =
      ASK_AFTER[this.isAwaited() ? "waiting" : this.model.get("is_live") ? "live" : "idle"];
    // One question waits for a busy kernel, and is put again only in case it was lost.
    if (Date.now() - (this.repeatedAt ?? 0) < (this.isAsked ? 4 * SILENCE : gap)) return;
    if (!this.isAsked) this.askedAt = Date.now();
    Object.assign(this, { isAsked: true, repeatedAt: Date.now() });
    this.send({ seen: this.model.get("version") });
  }

  enlarged(row, step) {
    this.send({ enlarge: [row, step] });
    return new Promise((resolve) => this.wanted.set(String([row, step]), resolve));
  }
}

// Returns the note that follows a widget's output, and has that and the saved picture hidden.
function hideSavedPicture(el, id) {
  for (let node = el, depth = 0; node && depth < 8; node = node.parentElement, depth++) {
    const note = node.nextElementSibling?.querySelector(`.tb-saved[data-of="${id}"]`);
    if (!note || node.nextElementSibling.querySelector(".tunebook")) continue;
    if (!node.hasAttribute("data-tunebook-live")) node.setAttribute("data-tunebook-live", "");
    return note;
  }
}

// Returns what the user must know about the link to the kernel, and whether the page may be old.
function connectionNotice(kernel, model, isSavedBehind) {
  const since = new Date(kernel.heardAt).toLocaleTimeString();
  const cure = model.get("code") ? `run this: ${model.get("code")}` : "run its cell again.";
  if (kernel.isGone()) {
    const training = model.get("is_live") ? " Training in the background goes on without it." : "";
    return [
      `Disconnected: the kernel has restarted or stopped, so this is as it was at ${since}.${training} To look again, ${cure}`,
      true,
    ];
  }
  if (kernel.isSilentFor(SILENCE) && (model.get("is_live") || kernel.isAwaited())) {
    if (Date.now() - kernel.heardAt < 3 * SILENCE)
      return ["A cell is busy. Hover and zoom work; the controls will answer when it ends.", false];
    return [
      `No news since ${since}: the kernel is busy, or has restarted. If it has restarted, ${cure}`,
      true,
    ];
  }
  if (isSavedBehind)
    return [
      "This page was reopened. Run this cell again before you save, or the notebook keeps an earlier picture.",
      false,
    ];
  return ["", false];
}

// Scrolls as little as it takes to show a node, and `room` pixels of the widget below its top.
function bringIntoView(root, node, room = 0) {
  const [whole, box] = [root.getBoundingClientRect(), node.getBoundingClientRect()];
  const height = Math.min(room || box.height + 8, whole.bottom - box.top);
  const marker = root.appendChild(element("div"));
  marker.style.cssText = `position: absolute; top: ${box.top - whole.top}px; height: ${height}px`;
  marker.scrollIntoView({ block: "nearest" });
  marker.remove();
}

// The next two are called at a click. Each returns a function for when the kernel has answered,
// which brings the answer into view.

// A click on a chart, a cell or a map fills in a field elsewhere, and the answer is under that
// field. If the field is above the click, the answer is the next part that has changed.
function revealerOfChoice(root, clicked, name) {
  const later = [...root.querySelectorAll(".tb-part")].filter((part) => follows(part, clicked));
  const before = later.map((part) => part.html);
  const top = clicked.getBoundingClientRect().top - root.getBoundingClientRect().top;
  return () => {
    const field = [...root.querySelectorAll("input, select")].find((each) => each.name === name);
    if (!field) return;
    const row = field.closest(".tb-row") ?? field;
    const isBelow = row.getBoundingClientRect().top - root.getBoundingClientRect().top > top;
    const answer = isBelow ? row : later.find((part, at) => part.html !== before[at]);
    if (answer) bringIntoView(root, answer, ANSWER_HEIGHT);
  };
}

// A button's answer is a message that was not there before.
function revealerOfMessage(root) {
  const messages = () => [...root.querySelectorAll(".tb-note, .tb-error")];
  const before = new Set(messages().map((each) => each.textContent));
  return () => {
    const answer = messages().find((each) => !before.has(each.textContent));
    if (answer) bringIntoView(root, answer);
  };
}

function follows(node, other) {
  return Boolean(other.compareDocumentPosition(node) & Node.DOCUMENT_POSITION_FOLLOWING);
}

function render({ model, el }) {
  const root = el.appendChild(element("div", "tunebook"));
  const notice = root.appendChild(element("div", "tb-connection"));
  notice.setAttribute("role", "status");
  const parts = Array.from({ length: model.get("part_count") }, () =>
    root.appendChild(element("div", "tb-part")),
  );
  const tip = root.appendChild(element("div", "tb-tip"));
  const kernel = new Kernel(model, el);
  let [lastMove, revealAnswer] = [null, null];

  const page = {
    set: (name, value) => kernel.act({ set: name, value }),
    choose(name, value, clicked) {
      revealAnswer = revealerOfChoice(root, clicked, name);
      page.set(name, value);
    },
    isAwaited: kernel.isAwaited,
    tip(rows, event) {
      tip.replaceChildren(...(rows ?? []));
      if (!rows) return;
      const box = root.getBoundingClientRect();
      const [x, y] = [event.clientX - box.left, event.clientY - box.top];
      const left = x + 16 + tip.offsetWidth < box.width ? x + 16 : x - 16 - tip.offsetWidth;
      tip.style.left = `${Math.max(left, 0)}px`;
      tip.style.top = `${Math.max(Math.min(y + 16, box.height - tip.offsetHeight), 0)}px`;
    },
  };

  function update() {
    parts.forEach((part, at) => {
      const html = model.get(`part_${at}`);
      if (html === part.html) return;
      const fresh = Object.assign(document.createElement("template"), { innerHTML: html });
      morph(part, fresh.content);
      part.html = html;
    });
    root.querySelectorAll(".tb-part video").forEach((video) => (video.muted = true));
    if (!kernel.isAwaited())
      root.querySelectorAll("input, select, textarea").forEach(showKernelsValue);
    for (const node of root.querySelectorAll(".tb-charts")) {
      const picker = [...root.querySelectorAll("input.tb-picked-step")].find(
        (each) => each.name === node.dataset.pick,
      );
      (node.charts ??= new ChartGroup(node, page)).update(Number(picker?.defaultValue ?? 0));
    }
    // A chart that was drawn afresh under a resting pointer shows its values again.
    const under = lastMove && document.elementFromPoint(lastMove.clientX, lastMove.clientY);
    if (under && root.contains(under)) under.onpointermove?.(lastMove);
  }

  // The page may change under someone who types, so a text goes back to where its typing began.
  function begin({ target }) {
    if (!target.isBeingEdited) target.began = { submit: target.name, seen_text: target.value };
  }
  root.addEventListener("beforeinput", begin);
  root.addEventListener("input", ({ target }) => {
    target.isBeingEdited = !("eager" in target.dataset);
    if ("eager" in target.dataset) page.set(target.name, target.value);
  });
  function commit(control) {
    control.isBeingEdited = false;
    if (control.tagName === "TEXTAREA") kernel.act({ ...control.began, value: control.value });
    else if (!("eager" in control.dataset))
      page.set(control.name, control.type === "checkbox" ? control.checked : control.value);
  }
  root.addEventListener("change", ({ target }) => target.isBeingEdited && commit(target));
  // In JupyterLab, Enter brings no change event, and a slider's arrow keys are cancelled.
  root.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && !event.isComposing) {
      const isText = event.target.tagName === "TEXTAREA";
      if (isText) event.preventDefault();
      if (isText && event.shiftKey) {
        begin(event);
        document.execCommand("insertLineBreak");
      } else if (event.target.isBeingEdited) commit(event.target);
    }
    if (event.key.startsWith("Arrow") && event.target.name) event.stopPropagation();
  });
  root.addEventListener("focusout", ({ target }) => {
    if (target.isBeingEdited && target.tagName === "TEXTAREA") commit(target);
    target.isBeingEdited = false;
  });
  root.addEventListener("click", ({ target, detail: clicks }) => {
    const data = target.closest("[data-name]")?.dataset;
    if (data?.by) {
      const field = target.parentElement.querySelector("input[type=number]");
      field.stepUp(Number(data.by));
      page.set(data.name, field.value);
    } else if (data && "value" in data) {
      if (target.closest(".tb-stepper")) page.set(data.name, data.value);
      else page.choose(data.name, data.value, target);
    } else if (data && clicks < 2) {
      // The second half of a double click may land on a button that has taken the first's place.
      revealAnswer = revealerOfMessage(root);
      kernel.press(data.name);
    }
  });
  root.addEventListener("pointermove", (event) => {
    lastMove = event;
    const text = event.target.dataset?.tip;
    if (!event.target.onpointermove) page.tip(text ? [text] : null, event);
  });
  root.addEventListener("pointerleave", () => page.tip((lastMove = null)));
  enlargeOnClick(root, kernel);

  let [isInView, savedMatchedAt] = [true, Date.now()];
  const watcher = new IntersectionObserver((entries) => (isInView = entries.at(-1).isIntersecting));
  watcher.observe(root);

  function tick() {
    const note = hideSavedPicture(el, model.get("saved_id"));
    const isWatched = isInView && !document.hidden;
    if (!isWatched || !(Number(note?.dataset.version) < kernel.savedVersion))
      savedMatchedAt = Date.now();
    if (isWatched || kernel.isAwaited()) kernel.askIfDue();
    if (revealAnswer && !kernel.isAwaited()) {
      if (isWatched) revealAnswer(); // someone who has scrolled away meanwhile is not pulled back
      revealAnswer = null;
    }
    const [text, isStale] = connectionNotice(kernel, model, Date.now() - savedMatchedAt > SILENCE);
    if (notice.textContent !== text) notice.textContent = text;
    root.classList.toggle("tb-stale", isStale);
    root.classList.toggle("tb-waiting", kernel.isAwaited() && !kernel.isGone());
    if (kernel.isGone()) {
      root
        .querySelectorAll("[name], button[data-name]")
        .forEach((control) => (control.disabled = true));
      parts.forEach((part) => (part.html = null)); // so that a kernel that comes back enables them
    } else if (parts[0].html === null) update();
  }

  model.on("change", update);
  update();
  tick();
  const timer = setInterval(tick, 100);
  return () => {
    clearInterval(timer);
    watcher.disconnect();
  };
}

// anywidget gives this script two seconds by the clock to load, and a page that stalls misses that.
// The view is still drawn, but the model's handler then fails on every message from the kernel,
// for good. Such a model gets the handler of its base class, and asks for the state that it missed.
async function reconnectIfTimedOut(model) {
  const inner = await model.widget_manager.get_model(model.get("comm_id"));
  try {
    await inner._handle_comm_msg?.({ content: { data: {} } }); // which does nothing if all is well
  } catch {
    const base = Object.getPrototypeOf(Object.getPrototypeOf(inner));
    inner.comm?.on_msg((message) => base._handle_comm_msg.call(inner, message));
    inner.comm?.send({ method: "request_state" }, {});
  }
}

function initialize({ model }) {
  reconnectIfTimedOut(model); // not awaited, since the handler waits for this function to end
}

export default { initialize, render };
