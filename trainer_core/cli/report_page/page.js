"use strict";
// Everything from a run reaches the page as a text node, never as markup.
const { runs, settings } = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#2f6fde", "#e0701a", "#1a9a6c", "#c2438f", "#8059d4", "#a08a00", "#1c9db5", "#d13c3c"];
const WIDTH = 400, HEIGHT = 210, LEFT = 52, RIGHT = 388, TOP = 8, BOTTOM = 188, MOST_READINGS = 6;
const [STEP, TOKENS, MEAN, LOW, HIGH] = [0, 1, 2, 3, 4];
const find = (selector) => document.querySelector(selector);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));

function short(value, digits = 4) {
  if (value === null) return "";
  const size = Math.abs(value);
  if (size && (size < 0.01 || size >= 1e15)) return Number(value.toPrecision(digits)).toExponential();
  const power = size < 1e4 ? 0 : Math.floor(Math.log10(size) / 3);
  return Number((value / 1000 ** power).toPrecision(digits)) + ["", "k", "M", "B", "T"][power];
}

function roundTicks(low, high) {
  const rough = (high - low) / 5, power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

function axis(values, from, to, logarithmic) {
  const warp = logarithmic ? Math.log10 : (value) => value;
  let low = values.reduce((a, b) => Math.min(a, b)), high = values.reduce((a, b) => Math.max(a, b));
  if (high - low <= Math.abs(high) * 1e-9) [low, high] = [low - (Math.abs(low) / 10 || 1), high + (Math.abs(high) / 10 || 1)];
  const ticks = logarithmic && high / low > 100
    ? roundTicks(warp(low), warp(high)).filter(Number.isInteger).map((power) => 10 ** power)
    : roundTicks(low, high);
  return { ticks, place: (value) => from + ((warp(value) - warp(low)) / (warp(high) - warp(low))) * (to - from) };
}

const nearest = (points, distance) => points.reduce((a, b) => (distance(b) < distance(a) ? b : a));

function drawMarks(run, x, along) {
  return run.marks.map((mark) => {
    const known = run.curves.lr.length ? nearest(run.curves.lr, (point) => Math.abs(point[STEP] - mark.step)) : [1, 0];
    const at = x.place(along === STEP ? mark.step : (known[TOKENS] * mark.step) / known[STEP]);
    const d = {
      skip: `M${at - 3},${BOTTOM - 8}l6,6m0,-6l-6,6`,
      lost: `M${at - 3},${TOP}h6l-3,6z`,
      arrived: `M${at - 3},${TOP + 13}h6l-3,-6z`,
      back: `M${at + 6},${TOP}v6l-6,-3z`,
    }[mark.kind] ?? `M${at},${TOP}V${BOTTOM}`;
    return svg("path", { d, class: `mark ${mark.kind}`, stroke: run.colour }, svg("title", {}, `${run.name}: ${mark.text}`));
  });
}

function drawCurve({ colour, points, label }, x, y, along) {
  const trace = (column) => points.map((point) => `${x.place(point[along]).toFixed(1)},${y.place(point[column]).toFixed(1)}`);
  const dots = points.length > 30 ? [] : points;
  return [
    svg("polygon", { class: "spread", fill: colour, points: [...trace(LOW), ...trace(HIGH).reverse()].join(" ") }),
    svg("polyline", { class: label ? "curve part" : "curve", stroke: colour, points: trace(MEAN).join(" ") }),
    ...dots.map((point) => svg("circle", { cx: x.place(point[along]), cy: y.place(point[MEAN]), r: label ? 1.6 : 2.2, fill: colour })),
  ];
}

// With one run in a chart, its parts get colours of their own: many of them, such as layers, along a scale.
function colourParts(lines) {
  const parts = lines.filter((line) => line.label), many = parts.length >= COLOURS.length;
  if (new Set(lines.map((line) => line.run)).size > 1) return [];
  const spare = COLOURS.filter((colour) => colour !== lines[0].run.colour);
  parts.forEach((line, number) => {
    line.colour = many ? `hsl(${260 - (240 * number) / (parts.length - 1)} 65% 48%)` : spare[number];
  });
  const key = (line) => html("span", { style: `color: ${line.colour}` }, line.label || "all");
  return !parts.length ? [] : many ? [key(parts[0]), "to", key(parts.at(-1))] : lines.map(key);
}

const chart = (title, pointsOf, floor) => chartOfParts(title, (run) => [["", pointsOf(run) ?? []]], floor);

function chartOfParts(title, partsOf, floor = []) {
  const along = find("#by-tokens").checked ? TOKENS : STEP, logarithmic = find("#log-scale").checked;
  const lines = runs
    .filter((run) => run.shown.checked)
    .flatMap((run) => partsOf(run).map(([label, points]) =>
      ({ run, label, colour: run.colour, points: points.filter((point) => !logarithmic || point[LOW] > 0) })))
    .filter((line) => line.points.length);
  const figure = html("figure", {}, html("h2", {}, title));
  if (!lines.length) return filled(figure, {}, [html("p", { class: "key" }, "Nothing recorded yet.")]);
  const legend = html("div", { class: "key legend" }, ...colourParts(lines));
  const all = lines.flatMap((line) => line.points);
  const ends = lines.map(({ run }) => run.curves.lr.at(-1)?.[along] ?? 0);
  const x = axis([0, ...ends, ...all.map((point) => point[along])], LEFT, RIGHT, false);
  const y = axis([...(logarithmic ? [] : floor), ...all.flatMap((point) => [point[LOW], point[HIGH]])], BOTTOM, TOP, logarithmic);
  const picture = svg(
    "svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
    ...y.ticks.flatMap((tick) => [
      svg("path", { class: "grid", d: `M${LEFT},${y.place(tick)}H${RIGHT}` }),
      svg("text", { x: LEFT - 6, y: y.place(tick) + 4, "text-anchor": "end" }, short(tick)),
    ]),
    ...x.ticks.map((tick) => svg("text", { x: x.place(tick), y: HEIGHT - 6, "text-anchor": "middle" }, short(tick))),
    ...lines.flatMap((line) => drawCurve(line, x, y, along)),
    ...[...new Set(lines.map((line) => line.run))].flatMap((run) => drawMarks(run, x, along)),
  );
  const reading = html("div", { class: "reading" });
  picture.addEventListener("pointermove", (event) => {
    const box = picture.getBoundingClientRect(), at = ((event.clientX - box.left) / box.width) * WIDTH;
    const height = ((event.clientY - box.top) / box.height) * HEIGHT;
    const read = lines.map((line) => ({ ...line, point: nearest(line.points, (one) => Math.abs(x.place(one[along]) - at)) }));
    const distance = ({ point }) => Math.abs(y.place(point[MEAN]) - height);
    const closest = new Set([...read].sort((a, b) => distance(a) - distance(b)).slice(0, MOST_READINGS));
    reading.replaceChildren(...read.filter((line) => !line.label || closest.has(line)).map(({ run, label, colour, point }) => {
      const spread = point[LOW] < point[HIGH] ? ` (${short(point[LOW])} to ${short(point[HIGH])})` : "";
      const text = `${run.name}${label && `, ${label}`}, step ${point[STEP].toLocaleString("en")}: ${short(point[MEAN], 6)}${spread}`;
      return html("div", { style: `color: ${colour}` }, text);
    }));
  });
  picture.addEventListener("pointerleave", () => reading.replaceChildren());
  return filled(figure, {}, [picture, legend, reading]);
}

function drawCharts() {
  const titles = (kind) => [...new Set(runs.flatMap((run) => Object.keys(run[kind])))];
  const charts = (kind, floor) => titles(kind).map((title) => chart(title, (run) => run[kind][title], floor));
  const inGiB = (point) => point.map((value, column) => (column < MEAN ? value : value / 2 ** 30));
  find("#charts").replaceChildren(
    chart("Training loss", (run) => run.curves.loss),
    ...(titles("validations").length ? charts("validations") : [chart("Validation loss", () => [])]),
    ...charts("scores", [0]),
    chart("Learning rate", (run) => run.curves.lr, [0]),
    chart("Gradient norm", (run) => run.curves.grad_norm, [0]),
    chart("Tokens a second", (run) => run.curves.tokens_per_s, [0]),
    chart("Peak memory, GiB", (run) => run.curves.peak_memory.map(inGiB), [0]),
    ...charts("splits"),
    ...[...new Set(runs.flatMap((run) => run.further.map(([title]) => title)))]
      .map((title) => chartOfParts(title, (run) => run.further.find(([own]) => own === title)?.[1] ?? [])),
  );
}

function answersOf(run) {
  const labels = run.answers.map(({ split, step }) => `${split} at step ${step.toLocaleString("en")}`);
  const choice = html("select", { "aria-label": "Validation" }, ...labels.map((label) => html("option", {}, label)));
  const table = html("table", {}), note = html("span", { class: "key" });
  function show() {
    const { rows, count } = run.answers[choice.selectedIndex];
    table.replaceChildren(row("th", ["Prompt", "Expected", "Answer", ""]), ...rows.map((cells) => row("td", cells)));
    note.textContent = rows.length < count ? `The first ${rows.length} of ${count}; answers.jsonl has them all.` : "";
  }
  choice.selectedIndex = labels.length - 1;
  choice.addEventListener("change", show);
  show();
  return html("section", {}, html("h2", {}, `Answers of ${run.name} `, choice, " ", note), html("div", { class: "scroll" }, table));
}

function fillTable(selector, heads, rows) {
  find(selector).hidden = !rows.length;
  find(`${selector} table`).append(row("th", heads), ...rows.map((cells) => row("td", cells)));
}

find("#runs").append(row("th", ["Run", "State", "Step", "Last loss", "Best validation", "Skipped", "Engine", "Time kept"]));
runs.forEach((run, number) => {
  run.colour = COLOURS[number % COLOURS.length];
  run.shown = html("input", { type: "checkbox", checked: "", style: `accent-color: ${run.colour}` });
  const name = html("label", { style: `color: ${run.colour}` }, run.shown, " ", run.name);
  const progress = [run.step, run.total_steps].filter((count) => count !== null).map((count) => count.toLocaleString("en"));
  const best = run.best_valid ? short(run.best_valid[0], 5) + run.best_valid[1] : "";
  const kept = run.kept === null ? "" : `${Math.round(run.kept * 100)}%`;
  const cells = [name, run.status, progress.join(" of "), short(run.last_loss, 5), best, run.skipped, run.engine, kept];
  find("#runs").append(row("td", cells));
});
find("#answers").append(...runs.filter((run) => run.answers.length).map(answersOf));
const differs = ([, values]) => new Set(values).size > 1;
fillTable("#differences", ["Key", ...runs.map((run) => run.name)], settings.filter(differs).map((entry) => entry.flat()));
fillTable("#shared", ["Key", "Value"], settings.filter((entry) => !differs(entry)).map(([key, values]) => [key, values[0]]));
fillTable("#events", ["Run", "Event"], runs.flatMap((run) => run.marks.map((mark) => [run.name, mark.text])));
document.addEventListener("change", drawCharts);
drawCharts();
