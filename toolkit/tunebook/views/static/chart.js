// Draws the charts of views/chart.py as SVG. Hover, zoom and the legend need no kernel; after a
// zoom, the kernel sends the points that it had thinned out of that stretch.

const MARGIN = { left: 62, right: 26, top: 18, bottom: 38 };
const DASHES = { "-": "", "--": "7 4", ":": "2 3", "-.": "9 3 2 3" };
const MOST_MARKERS = 60;
const REACH = 6; // pixels within which the pointer finds a spike, and past which a press is a drag

function svg(name, attributes = {}, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.textContent = text;
  return node;
}

function figures(value, digits = 4) {
  if (Number.isInteger(value)) return value.toLocaleString("en");
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(rounded) < 1e-3 ? rounded.toExponential() : String(rounded);
}

// A little of the text's colour keeps a line visible in a dark theme.
function ink(line) {
  if (line.colour === "#000000") return "currentColor";
  return `color-mix(in srgb, ${line.colour} 85%, currentColor)`;
}

function stroke(line, width = line.width) {
  return `stroke: ${ink(line)}; stroke-width: ${width}; stroke-dasharray: ${DASHES[line.dashes] || "none"}`;
}

function swatch(line) {
  const key = svg("svg", { width: 26, height: 10 });
  key.append(svg("path", { d: "M0 5H26", style: stroke(line, 2.5) }));
  return key;
}

// Returns the first index whose number is not below `value`.
function bisect(numbers, value) {
  let [low, high] = [0, numbers.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (numbers[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Returns the rows of a line from one x to another, as [start, stop).
function rowsWithin(line, first, last) {
  const stop = bisect(line.x, last);
  return [bisect(line.x, first), stop + Number(line.x[stop] === last)];
}

// Returns the lower (-1) or the upper (1) edge of a line's band, if it has one.
function edge(line, side) {
  return line.spread.map((spread, at) => line.y[at] + side * spread);
}

// Returns the values that are in view, with those where the line crosses an edge.
function valuesInView(line, span) {
  const crossings = span.flatMap((end) => {
    const at = bisect(line.x, end);
    if (at === 0 || at === line.x.length) return [];
    const share = (end - line.x[at - 1]) / (line.x[at] - line.x[at - 1]);
    return [line.y[at - 1] + share * (line.y[at] - line.y[at - 1])];
  });
  const rows = rowsWithin(line, ...span);
  const edges = [-1, 1].flatMap((side) => edge(line, side).slice(...rows));
  return [...line.y.slice(...rows), ...crossings, ...edges];
}

function extent(values) {
  return values.reduce(
    ([low, high], v) => [Math.min(low, v), Math.max(high, v)],
    [Infinity, -Infinity],
  );
}

function roundTicks(low, high, count, smallest = 0) {
  const rough = Math.max((high - low) / count, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((each) => each * power >= rough);
  const first = Math.ceil(low / gap);
  const length = Math.floor(high / gap + 1e-9) - first + 1;
  return Array.from({ length }, (_, at) => Number(((first + at) * gap).toPrecision(12)));
}

function logTicks(low, high, count) {
  const decades = Math.log10(high / low);
  if (decades < 1) return roundTicks(low, high, count);
  const powers = roundTicks(Math.floor(Math.log10(low)), Math.log10(high), count + 1, 1);
  const marks = decades < count / 2.5 ? [1, 2, 5] : decades < count / 1.5 ? [1, 3] : [1];
  const ticks = powers.flatMap((power) => marks.map((mark) => Number(`${mark}e${power}`)));
  return ticks.filter((tick) => low <= tick && tick <= high);
}

// Returns a y axis that fits the lines in view. A far level would flatten them, and is left out.
function fitY(chart, lines, span, height) {
  let values = lines.flatMap((line) => valuesInView(line, span));
  const isLog = chart.is_log && values.some((value) => value > 0);
  const warp = isLog ? Math.log : Number;
  values = values.filter((value) => !isLog || value > 0).map(warp);
  let [low, high] = values.length ? extent(values) : [0, 1];
  const near = Object.values(chart.levels).map(warp);
  [low, high] = extent([
    low,
    high,
    ...near.filter((y) => 2 * low - high <= y && y <= 2 * high - low),
  ]);
  const room = 0.06 * (high - low || Math.abs(high) || 1);
  [low, high] = [low - room, high + room];
  const count = height / 26;
  return {
    toY: (value) =>
      isLog && value <= 0 ? 2 * height : ((high - warp(value)) / (high - low)) * height,
    ticks: isLog ? logTicks(Math.exp(low), Math.exp(high), count) : roundTicks(low, high, count),
  };
}

function legendText(line, span) {
  const seen = line.y.slice(...rowsWithin(line, ...span));
  if (!line.readout || !seen.length) return line.name;
  const text = `${line.name}: ${figures(seen.at(-1), 3)}`;
  if (line.readout !== "change" || seen.length < 2 || seen[0] <= 0) return text;
  const change = Math.round(100 * (seen.at(-1) / seen[0] - 1));
  return `${text} (${change < 0 ? "-" : "+"}${Math.abs(change)}%)`;
}

// Charts that share a zoom, if they share an x axis. `page` has set(name, value),
// choose(name, value, clicked), isAwaited() and tip(lines, event).
class ChartGroup {
  constructor(node, page) {
    Object.assign(this, { node, page, zooms: {}, hidden: new Set() });
    new ResizeObserver(() => this.update(this.picked)).observe(node);
  }

  update(picked) {
    const data = this.node.dataset;
    const state = [
      data.charts,
      data.detail,
      data.zoom,
      data.hidden,
      data.restarts,
      picked,
      this.node.clientWidth,
      this.page.isAwaited(),
    ];
    if (this.isDragging || state.every((each, at) => each === this.state?.[at])) return;
    [this.whole, this.detail, this.detailZoom] = [data.charts, data.detail, data.zoom].map((text) =>
      JSON.parse(text),
    );
    this.axis = this.whole[0].x_label;
    // A run that was trained anew has none of the zooms of the one before, on any axis.
    if (this.restarts !== data.restarts) this.zooms = {};
    this.restarts = data.restarts;
    // Once the kernel has heard all that the user did, its word counts: another cell may have zoomed.
    if (!this.page.isAwaited()) {
      this.zooms[this.axis] = this.detailZoom;
      this.hidden = new Set(JSON.parse(data.hidden));
    }
    Object.assign(this, { state, picked });
    this.draw();
  }

  // `zoom` is [first, last], where a last of null follows the run; or null for everything.
  zoomTo(axis, zoom) {
    this.zooms[axis] = zoom;
    if (axis === this.axis && this.node.dataset.control)
      this.page.set(this.node.dataset.control, zoom);
    this.draw();
  }

  draw() {
    const [zoom, fine] = [this.zooms[this.axis], this.detailZoom];
    const isFine =
      zoom && fine && fine[0] <= zoom[0] && (zoom[1] ?? Infinity) <= (fine[1] ?? Infinity);
    const charts = isFine && this.detail ? this.detail : this.whole;
    const focused =
      this.node.contains(document.activeElement) && document.activeElement.dataset.line;
    const bar = element("div", "tb-chart-bar");
    bar.append(element("span", "tb-hint", this.node.dataset.hint));
    if (Object.values(this.zooms).some(Boolean)) {
      const reset = () => Object.keys(this.zooms).forEach((axis) => this.zoomTo(axis, null));
      bar.append(Object.assign(element("button", "", "Reset zoom"), { onclick: reset }));
    }
    const boxes = charts.map(() => element("div", "tb-chart"));
    const holder = element("div", "tb-chart-boxes");
    holder.append(...boxes);
    // They are laid out at their full height before they are measured, or the page would jump.
    const places = boxes.map((box, at) => {
      box.append(element("h4", "", charts[at].title));
      const span = this.spanOf(at);
      if (charts[at].has_legend) box.append(this.legend(charts[at].lines, charts[at].levels, span));
      return [box.appendChild(element("div", "tb-plot")), span];
    });
    const every = new Map(
      this.whole.flatMap((chart) => chart.lines.map((line) => [line.name, line])),
    );
    const shared =
      "sharedLegend" in this.node.dataset ? [this.legend([...every.values()], {}, [0, 0])] : [];
    this.node.replaceChildren(bar, holder, ...shared);
    places.forEach(
      ([place, span], at) =>
        place.clientWidth && this.plot(place, charts[at], span, this.fullSpan(at)),
    );
    [...this.node.querySelectorAll("button")]
      .find((each) => each.dataset.line === focused)
      ?.focus();
  }

  fullSpan(at) {
    const chart = this.whole[at];
    const [first, last] =
      chart.span ?? extent(chart.lines.flatMap((line) => [line.x[0], line.x.at(-1)]));
    return first < last ? [first, last] : first === last ? [first - 1, last + 1] : [0, 1];
  }

  spanOf(at) {
    const [zoom, full] = [this.zooms[this.whole[at].x_label], this.fullSpan(at)];
    return zoom ? [zoom[0], zoom[1] ?? Math.max(full[1], zoom[0] + 1e-6)] : full;
  }

  legend(lines, levels, span) {
    const legend = element("div", "tb-legend");
    for (const line of lines) {
      const entry = element("button");
      entry.append(swatch(line), element("span", "", legendText(line, span)));
      entry.dataset.line = line.name;
      entry.ariaPressed = String(!this.hidden.has(line.name));
      entry.onclick = () => this.toggle(line.name);
      entry.onpointerenter = () => this.highlight(this.hidden.has(line.name) ? null : line.name);
      entry.onpointerleave = () => this.highlight(null);
      legend.append(entry);
    }
    for (const label of Object.keys(levels)) {
      const entry = legend.appendChild(element("span"));
      entry.append(swatch({ colour: "#D55E00", dashes: "--" }), element("span", "", label));
    }
    return legend;
  }

  toggle(name) {
    if (!this.hidden.delete(name)) this.hidden.add(name);
    this.page.set("Hidden lines", [...this.hidden]);
    this.draw();
  }

  highlight(name) {
    for (const line of this.node.querySelectorAll("g[data-line]")) {
      line.classList.toggle("tb-faded", name !== null && line.dataset.line !== name);
    }
  }

  plot(place, chart, span, full) {
    const width = place.clientWidth - MARGIN.left - MARGIN.right;
    const height = place.clientHeight - MARGIN.top - MARGIN.bottom;
    const lines = chart.lines.filter((line) => !this.hidden.has(line.name));
    const isWhole = chart.x_label === "step" || chart.x_label === "index";
    const pad = 0.015 * (span[1] - span[0]);
    const toX = (x) => ((x - span[0] + pad) / (span[1] - span[0] + 2 * pad)) * width;
    const fromX = (x) => span[0] - pad + (x / width) * (span[1] - span[0] + 2 * pad);
    const { toY, ticks } = fitY(chart, lines, span, height);

    const canvas = svg("svg", {
      width: place.clientWidth,
      height: place.clientHeight,
      role: "img",
      "aria-label": chart.title,
    });
    const frame = canvas.appendChild(
      svg("g", { transform: `translate(${MARGIN.left} ${MARGIN.top})` }),
    );
    const label = (text, x, y, anchor, more = {}) =>
      frame.append(svg("text", { x, y, "text-anchor": anchor, ...more }, text));
    for (const tick of roundTicks(
      ...span,
      width / (isWhole && span[1] >= 1e4 ? 80 : 46),
      Number(isWhole),
    )) {
      frame.append(svg("path", { class: "tb-rule", d: `M${toX(tick)} 0V${height}` }));
      label(figures(tick, 8), toX(tick), height + 15, "middle", { class: "tb-x" });
    }
    for (const tick of ticks) {
      frame.append(svg("path", { class: "tb-rule", d: `M0 ${toY(tick)}H${width}` }));
      label(figures(tick, 8), -5, toY(tick) + 4, "end", { class: "tb-y" });
    }
    label(chart.x_label, width / 2, height + 32, "middle");
    label(chart.y_label, -height / 2, 11 - MARGIN.left, "middle", { transform: "rotate(-90)" });

    const inside = frame.appendChild(svg("svg", { width, height })); // which clips
    for (const level of Object.values(chart.levels)) {
      inside.append(
        svg("path", {
          d: `M0 ${toY(level)}H${width}`,
          style: stroke({ colour: "#D55E00", dashes: "--" }, 1),
        }),
      );
    }
    for (const [x, text] of chart.marks.filter(([x]) => span[0] <= x && x <= span[1])) {
      inside.append(svg("path", { class: "tb-mark", d: `M${toX(x)} 0V${height}` }));
      const isLeft = toX(x) < width / 2; // so the label has room on the line's right
      label(text, toX(x) + (isLeft ? 4 : -4), 11, isLeft ? "start" : "end");
    }
    const isPickable = chart.x_label === "step" && this.node.dataset.pick;
    if (isPickable && this.picked) {
      inside.append(svg("path", { class: "tb-picked", d: `M${toX(this.picked)} 0V${height}` }));
    }
    const tagged = [];
    for (const line of lines) {
      const [start, stop] = rowsWithin(line, ...span);
      const points = [];
      for (let at = Math.max(start - 1, 0); at < Math.min(stop + 1, line.x.length); at++) {
        points.push([toX(line.x[at]).toFixed(1), toY(line.y[at]).toFixed(1)]);
      }
      const group = inside.appendChild(svg("g", { "data-line": line.name }));
      const [low, high] = [-1, 1].map((side) =>
        edge(line, side).map((y, at) => [toX(line.x[at]), toY(y)]),
      );
      const band = { points: [...low, ...high.reverse()].join(" "), style: `fill: ${ink(line)}` };
      if (low.length) group.append(svg("polygon", band));
      group.append(svg("polyline", { points: points.join(" "), style: stroke(line) }));
      for (const [cx, cy] of line.marker && points.length < MOST_MARKERS ? points : []) {
        group.append(
          svg("circle", {
            cx,
            cy,
            r: line.marker === "." ? 1.5 : 2.5,
            style: `fill: ${ink(line)}`,
          }),
        );
      }
      const end = [toX(line.x[stop - 1]) + 5, toY(line.y[stop - 1]) + 4];
      const isFree = tagged.every(
        ([x, y]) => Math.abs(x - end[0]) > 16 || Math.abs(y - end[1]) > 10,
      );
      if (line.tag && stop > start && isFree) {
        label(line.tag, ...end, "start");
        tagged.push(end);
      }
      for (const [x, y] of line.spikes.filter(([x]) => span[0] <= x && x <= span[1])) {
        frame.append(svg("circle", { class: "tb-spike", cx: toX(x), cy: toY(y), r: 6 }));
        label(figures(x), toX(x), toY(y) - 9, "middle");
      }
    }
    const cursor = frame.appendChild(svg("g", { class: "tb-cursor" }));
    const area = frame.appendChild(
      svg("rect", { class: "tb-area", x: -8, y: -8, width: width + 16, height: height + 16 }),
    );
    place.append(canvas);
    this.listen(area, cursor, {
      chart,
      lines,
      span,
      full,
      toX,
      toY,
      fromX,
      height,
      isWhole,
      isPickable,
    });
  }

  listen(area, cursor, view) {
    let pressedAt = null;
    const pointer = (event) => {
      const box = area.getBoundingClientRect();
      return [event.clientX - box.left - 8, event.clientY - box.top - 8];
    };
    const leave = () => {
      cursor.replaceChildren();
      this.page.tip(null);
      this.highlight(null);
    };
    area.onpointerdown = (event) => {
      if (event.button) return;
      [pressedAt] = pointer(event);
      this.isDragging = true; // so that news of a live run does not replace the chart meanwhile
      area.setPointerCapture(event.pointerId);
    };
    area.onpointermove = (event) => {
      const [x, y] = pointer(event);
      if (pressedAt === null || Math.abs(x - pressedAt) <= REACH)
        return this.hover(cursor, view, x, y, event);
      leave();
      cursor.append(
        svg("rect", {
          x: Math.min(x, pressedAt),
          width: Math.abs(x - pressedAt),
          height: view.height,
        }),
      );
    };
    area.onpointerup = (event) => {
      const [[x, y], from] = [pointer(event), pressedAt];
      if (from === null) return;
      if (Math.abs(x - from) > REACH) {
        this.zoomTo(view.chart.x_label, zoomBetween(view, from, x));
      } else if (view.isPickable && view.lines.length) {
        const found = nearest(view, x, y);
        this.page.choose(this.node.dataset.pick, found.line.x[found.at], this.node);
      }
    };
    const release = () => ([pressedAt, this.isDragging] = [null, false]);
    area.addEventListener("pointerup", release);
    area.onpointercancel = release;
    area.onpointerleave = leave;
  }

  hover(cursor, view, x, y, event) {
    if (!view.lines.length) return;
    const { line: own, at } = nearest(view, x, y);
    const where = own.x[at];
    const readings = view.lines.map((line) => ({ line, at: nearestRow(line, where) }));
    const isCrowded = readings.length > 3;
    if (isCrowded) readings.sort((a, b) => b.line.y[b.at] - a.line.y[a.at]);
    this.highlight(isCrowded ? own.name : null);
    cursor.replaceChildren(svg("path", { d: `M${view.toX(where)} 0V${view.height}` }));
    cursor.append(
      svg("circle", {
        cx: view.toX(where),
        cy: view.toY(own.y[at]),
        r: 4,
        style: `fill: ${ink(own)}`,
      }),
    );
    const rows = readings.map(({ line, at }) => {
      const elsewhere = line.x[at] === where ? "" : ` at ${figures(line.x[at])}`;
      const row = element("div", line === own && isCrowded ? "tb-nearest-line" : "");
      const spread = line.spread.length ? ` ± ${figures(line.spread[at], 2)}` : "";
      row.append(swatch(line), ` ${line.name}: ${figures(line.y[at])}${spread}${elsewhere}`);
      return row;
    });
    this.page.tip([element("b", "", `${view.chart.x_label} ${figures(where)}`), ...rows], event);
  }
}

function nearestRow(line, x) {
  const at = Math.min(bisect(line.x, x), line.x.length - 1);
  return at && x - line.x[at - 1] < line.x[at] - x ? at - 1 : at;
}

// Returns the point nearest to the pointer among those above and below it, so a spike is easy to hit.
function nearest(view, x, y) {
  let best = { distance: Infinity };
  for (const line of view.lines) {
    const [start, stop] = rowsWithin(line, view.fromX(x - REACH), view.fromX(x + REACH));
    const rows = Array.from({ length: stop - start }, (_, at) => start + at);
    for (const at of [nearestRow(line, view.fromX(x)), ...rows]) {
      const distance = Math.hypot(view.toX(line.x[at]) - x, view.toY(line.y[at]) - y);
      if (distance < best.distance) best = { line, at, distance };
    }
  }
  return best;
}

function zoomBetween(view, from, to) {
  let [first, last] = [Math.min(from, to), Math.max(from, to)].map(view.fromX);
  if (view.isWhole) [first, last] = [Math.floor(first), Math.ceil(last)];
  first = Math.max(first, view.full[0]);
  if (first >= view.full[1] || last <= first) return null;
  return [first, last >= view.full[1] ? null : last];
}
