// Draws one chart as SVG, at the width that it has on the screen, so that its labels keep their size.
const [STEP, TOKENS, MEAN, LOW, HIGH, STDERR] = [0, 1, 2, 3, 4, 5];
const COLOURS = 8, DASHES = ["none", "6 3", "2 3", "8 3 2 3"];
const MOST_DOTS = 30, MOST_READINGS = 6, MOST_RUNS_IN_LEGEND = 6, CHARACTER_WIDTH = 6.6;
const nearest = (items, distance) => items.reduce((a, b) => (distance(b) < distance(a) ? b : a));

// A few things get colours of their own. Many, such as layers, are spread along a scale.
const colourOf = (place, count) =>
  count <= COLOURS ? `var(--colour-${place})` : `hsl(${260 - (240 * place) / (count - 1)} 65% var(--lightness))`;

function roundTicks(low, high, count, smallestGap) {
  const rough = Math.max((high - low) / count, smallestGap), power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

function axis(values, from, to, { count, logarithmic = false, smallestGap = 0 }) {
  const warp = logarithmic ? Math.log10 : (value) => value;
  let low = values.reduce((a, b) => Math.min(a, b)), high = values.reduce((a, b) => Math.max(a, b));
  if (high - low <= Math.abs(high) * 1e-9) [low, high] = [low - Math.abs(low) / 10, high + (Math.abs(high) / 10 || 1)];
  const ticks = logarithmic && high / low > 100
    ? roundTicks(warp(low), warp(high), count, 1).map((power) => 10 ** power)
    : roundTicks(low, high, count, smallestGap);
  const place = (value) => from + ((warp(Math.max(value, low)) - warp(low)) / (warp(high) - warp(low))) * (to - from);
  return { ticks, place, from, to };
}

// With one run, colours tell its lines apart. With several, colours tell the runs apart and dashes their lines.
function styledLines(chart, { runs, logarithmic }) {
  const namesSplits = chart.lines.some((line) => line.split && line.split !== "training");
  const hasParts = chart.lines.some((line) => line.part);
  const lines = chart.lines
    .map((line) => ({
      run: runs[line.run],
      label: [line.part || (hasParts && "overall"), namesSplits && line.split].filter(Boolean).join(", "),
      isPart: Boolean(line.part),
      points: line.points.filter((point) => !logarithmic || point[LOW] > 0),
    }))
    .filter((line) => line.run.shown.checked && line.points.length)
    .sort((a, b) => a.isPart - b.isPart || (a.isPart ? a.label.localeCompare(b.label, "en", { numeric: true }) : 0));
  const labels = distinct(lines.map((line) => line.label));
  const isOneRun = labels.length > DASHES.length
    ? distinct(lines.map((line) => line.run)).length === 1
    : runs.filter((run) => run.shown.checked).length === 1;
  const hasOverall = lines.some((line) => !line.isPart), isCrowded = labels.length > COLOURS;
  return lines.map((line) => {
    const place = labels.indexOf(line.label), byLabel = isOneRun && labels.length > 1;
    return {
      ...line,
      colour: !byLabel ? line.run.colour : isCrowded && !line.isPart && hasParts ? "var(--ink)" : colourOf(place, labels.length),
      dashes: isOneRun || labels.length > DASHES.length ? DASHES[0] : DASHES[place],
      isMinor: line.isPart && (hasOverall || isCrowded),
    };
  });
}

function legendOf(lines, view) {
  const entry = ({ colour = "var(--faint)", dashes = DASHES[0] }, text) => html(
    "span", {},
    svg("svg", { width: 20, height: 8, style: `color: ${colour}` },
      svg("path", { d: "M0,4H20", stroke: "currentColor", "stroke-width": 2, "stroke-dasharray": dashes })),
    text,
  );
  const runs = distinct(lines.map((line) => line.run));
  const labelled = distinct(lines.map((line) => line.label)).filter(Boolean)
    .map((label) => lines.find((line) => line.label === label));
  if (runs.length > 1) {
    const names = runs.length > MOST_RUNS_IN_LEGEND ? [] : runs.map((run) => entry(run, run.name));
    if (labelled.length > DASHES.length) return [...names, `${labelled.length} lines for each run; point at one for its name`];
    return [...names, ...labelled.map(({ dashes, label }) => entry({ dashes }, label))];
  }
  const entries = labelled.map((line) => entry(line, line.label));
  const name = view.runs.length < 2 ? [] : entries.length ? [`${runs[0].name}:`] : [entry(runs[0], runs[0].name)];
  if (entries.length <= COLOURS) return [...name, ...entries];
  return [...name, ...entries.slice(0, 2), `${entries.length - 3} more`, entries.at(-1)];
}

// The error bars of a group's tasks would hide those of the group, so only the pointer shows them.
const errorOf = (line, point) => (line.isMinor ? 0 : point[STDERR] ?? 0);

function drawLine(line, x, y, along) {
  const { points } = line, hasDots = points.length <= MOST_DOTS;
  const trace = (valueOf) => points.map((point) => `${x.place(point[along]).toFixed(1)},${y.place(valueOf(point)).toFixed(1)}`);
  const bandError = (point) => (hasDots ? 0 : errorOf(line, point));
  const band = [...trace((point) => point[LOW] - bandError(point)), ...trace((point) => point[HIGH] + bandError(point)).reverse()];
  const bar = (point) => {
    const [low, high] = [-1, 1].map((sign) => y.place(point[MEAN] + sign * point[STDERR]));
    return svg("path", { class: "error-bar", d: `M${x.place(point[along]) - 3},${low}h6m-3,0V${high}m-3,0h6` });
  };
  const dot = (point) => svg("circle", { cx: x.place(point[along]), cy: y.place(point[MEAN]), r: line.isMinor ? 1.4 : 2.4 });
  return svg(
    "g", { class: line.isMinor ? "line minor" : "line", style: `color: ${line.colour}` },
    svg("polygon", { class: "band", points: band.join(" ") }),
    svg("polyline", { class: "curve", "stroke-dasharray": line.dashes, points: trace((point) => point[MEAN]).join(" ") }),
    ...(hasDots ? [...points.filter((point) => errorOf(line, point)).map(bar), ...points.map(dot)] : []),
  );
}

function markShape(kind, at, top, bottom) {
  const d = {
    skip: `M${at - 3},${bottom - 8}l6,6m0,-6l-6,6`,
    lost: `M${at - 3},${top}h6l-3,6z`,
    arrived: `M${at - 3},${top + 13}h6l-3,-6z`,
    back: `M${at + 6},${top}v6l-6,-3z`,
  }[kind] ?? `M${at},${top}V${bottom}`;
  return svg("path", { d, class: `mark ${kind}` });
}

const markText = (mark) => mark.text + (mark.changes?.length ? `: ${mark.changes.join("; ")}` : "");

// A label says as much as fits before the next one. The last may stand to the left of its line.
function markLabels(marks, x, top) {
  const labelled = marks.filter((mark) => mark.label).sort((a, b) => a.at - b.at)
    .filter((mark, place, all) => !place || mark.at - all[place - 1].at > 1);
  let free = 0;
  return labelled.flatMap((mark, place) => {
    const end = labelled[place + 1]?.at ?? x.to, fits = (text, from) => from + text.length * CHARACTER_WIDTH <= end + 1;
    const start = Math.min(mark.at, end - mark.label.length * CHARACTER_WIDTH);
    if (start < free) return [];
    const [first, ...others] = mark.changes;
    const texts = first ? [`${mark.label}: ${mark.changes.join("; ")}`, `${mark.label}: ${first}${others.length ? "; …" : ""}`] : [];
    const text = texts.find((one) => fits(one, start)) ?? mark.label;
    free = start + text.length * CHARACTER_WIDTH - 1;
    return [svg("text", { class: "mark-label", x: start, y: top - 4, style: `fill: ${mark.colour}` }, text)];
  });
}

// Shows the values under a mouse or a finger. After a touch they stay until the next touch elsewhere.
function addReadings(picture, reading, { lines, marks, x, y, view, unit }) {
  const cursor = svg("path", { class: "cursor" }), { along } = view;
  const whose = (run) => (view.runs.length > 1 ? [run.name] : []);
  function show(event) {
    const box = picture.getBoundingClientRect(), at = event.clientX - box.left, height = event.clientY - box.top;
    const across = (point) => Math.abs(x.place(point[along]) - at);
    const read = lines.map((line) => ({ ...line, point: nearest(line.points, across) }));
    const distance = ({ point }) => Math.abs(y.place(point[MEAN]) - height);
    const closest = new Set([...read].sort((a, b) => distance(a) - distance(b)).slice(0, MOST_READINGS));
    const values = read.filter((line) => !line.isPart || closest.has(line)).map(({ run, label, colour, point }) => {
      const range = point[LOW] < point[HIGH] ? ` (from ${short(point[LOW])} to ${short(point[HIGH])})` : "";
      const name = [...whose(run), label, `step ${counted(point[STEP])}`].filter(Boolean).join(", ");
      const value = withError(point[MEAN], point[STDERR], 6) + (unit && ` ${unit}`);
      return html("div", { style: `color: ${colour}` }, `${name}: ${value}${range}`);
    });
    const events = marks.filter((mark) => Math.abs(mark.at - at) < 8).slice(0, MOST_READINGS)
      .map((mark) => html("div", {}, [...whose(mark.run), markText(mark)].join(": ")));
    reading.replaceChildren(...values, ...events);
    cursor.setAttribute("d", `M${x.place(nearest(read.map((line) => line.point), across)[along])},${y.to}V${y.from}`);
  }
  picture.append(cursor);
  picture.addEventListener("pointerdown", show);
  picture.addEventListener("pointermove", show);
  picture.addEventListener("pointerleave", (event) => event.pointerType === "touch" || reading.replaceChildren());
}

function drawChart(chart, width, view) {
  const { along, logarithmic } = view, lines = styledLines(chart, view);
  if (!lines.length) {
    const hasValues = chart.lines.some((line) => view.runs[line.run].shown.checked);
    return [html("p", { class: "empty" }, hasValues ? "A log scale cannot show values of zero or less." : "No values to show.")];
  }
  const runs = distinct(lines.map((line) => line.run));
  const height = chart.is_large ? Math.min(Math.max(width * 0.55, 230), 300) : 180, top = 18, bottom = height - 34;
  const extremes = lines.flatMap((line) =>
    line.points.flatMap((point) => [point[LOW] - errorOf(line, point), point[HIGH] + errorOf(line, point)]));
  const heights = logarithmic ? extremes.filter((value) => value > 0) : [...extremes, ...(chart.from_zero ? [0] : [])];
  const y = axis(heights, bottom, top + 4, { count: chart.is_large ? 7 : 5, logarithmic });
  const left = Math.max(36, 10 + CHARACTER_WIDTH * Math.max(...y.ticks.map((tick) => short(tick, 6).length)));
  const ends = [...runs.map((run) => (along === STEP ? run.step : run.tokens)), ...lines.map((line) => line.points.at(-1)[along])];
  const x = axis([0, ...ends], left, width - 14, { count: Math.min(width / 55, 8), smallestGap: 1 });
  const marks = runs.flatMap((run) => run.marks.map((mark) => ({
    ...mark,
    run,
    at: x.place(along === STEP ? mark.step : mark.tokens),
    colour: view.runs.length > 1 ? run.colour : "var(--faint)",
  }))).filter((mark) => mark.at <= x.to);
  const picture = svg(
    "svg", { class: "plot", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": chart.title },
    ...y.ticks.flatMap((tick) => [
      svg("path", { class: "grid", d: `M${left},${y.place(tick)}H${x.to}` }),
      svg("text", { x: left - 6, y: y.place(tick) + 4, "text-anchor": "end" }, short(tick, 6)),
    ]),
    ...x.ticks.map((tick) => svg("text", { x: x.place(tick), y: bottom + 16, "text-anchor": "middle" }, short(tick))),
    svg("text", { x: (left + x.to) / 2, y: height - 4, "text-anchor": "middle" }, along === STEP ? "step" : "tokens trained on"),
    ...marks.map((mark) => svg("g", { style: `color: ${mark.colour}` }, markShape(mark.kind, mark.at, top, bottom))),
    ...markLabels(marks, x, top),
    ...[...lines].sort((a, b) => b.isMinor - a.isMinor).map((line) => drawLine(line, x, y, along)),
  );
  const reading = html("div", { class: "reading" });
  addReadings(picture, reading, { lines, marks, x, y, view, unit: chart.unit });
  return [picture, reading, html("div", { class: "legend" }, ...legendOf(lines, view).map((one) => html("span", {}, one)))];
}
