// Fills the page with the summary, the groups of charts, the answers and the recipes.
const { runs, sets, groups, scores, differences, shared } = JSON.parse(find("#data").textContent);
const MARK_NAMES = {
  phase: "phase", change: "changed recipe", resume: "resume", engine: "resume on another engine or layout",
  skip: "skipped step", lost: "node lost", arrived: "node joined", back: "rollback",
};
const MOST_DIFFERENCES_AT_TOP = 8;
const areSeveral = runs.length > 1, byRun = runs.length > 2 ? "by-run stacked" : "by-run";
const note = (text) => html("small", {}, text);
const nameOf = (run) => html("span", { style: `color: ${run.colour}` }, run.name);
const breakingAtDots = (key) => key.split(".").flatMap((part, place) => (place ? [".", html("wbr", {}), part] : [part]));
const keyRows = (rows) => rows.map(([key, ...values]) => [breakingAtDots(key), ...values]);
const stepsText = (first, last) => (first === last ? `step ${counted(first)}` : `steps ${counted(first)} to ${counted(last)}`);

// Shows a section only if it has rows. `heads` and `rows` begin with the run, which a single run does not need.
function fill(selector, heads, rows, kind, beginsWithRun = false) {
  const shown = (cells) => cells.slice(beginsWithRun && !areSeveral ? 1 : 0);
  find(selector).hidden = !rows.length;
  find(selector).append(html("div", { class: "scroll" }, table(shown(heads), rows.map(shown), kind)));
}

// `ends` holds a first and a last value, or only one.
function progress(ends, prefix = "") {
  if (!ends?.length) return [];
  const values = ends.map(({ value, stderr }) => html("span", { class: "value" }, withError(value, stderr, 4)));
  return [...values.flatMap((value, place) => (place ? [" → ", value] : [value])), note(prefix + stepsText(ends[0].step, ends.at(-1).step))];
}

function summaryOf(run) {
  const setName = (one) => (one.set ? `set ${one.set}, ` : "");
  const steps = [run.step, run.total_steps].filter((count) => count !== null).map(counted).join(" of ");
  return [
    areSeveral ? html("label", {}, run.shown, " ", nameOf(run)) : run.name,
    run.status,
    [steps, note(`${run.tokens < 1e4 ? counted(run.tokens) : short(run.tokens, 3)} tokens${run.skipped ? `, ${counted(run.skipped)} skipped step${run.skipped > 1 ? "s" : ""}` : ""}`)],
    run.validations.length ? run.validations.flatMap((one) => progress(one.ends, setName(one))) : "not measured",
    run.validations.flatMap((one) => progress([one.best], setName(one))),
    progress(run.training_loss),
    run.goodput === null ? "" : `${Math.round(run.goodput * 100)}%`,
    run.engine,
  ];
}

function fillSummary() {
  const heads = ["Run", "Status", "Steps", "Validation loss", "Best validation loss", "Training loss", "Goodput", "Engine"];
  fill("#runs", heads, runs.map(summaryOf), "stacked");
  const scoreRows = (isDetail) => scores.filter((score) => score.is_detail === isDetail)
    .map((score) => [score.title, ...runs.map((_, place) => progress(score.runs[place]))]);
  const scoreHeads = () => ["Score", ...(areSeveral ? runs.map(nameOf) : ["First → last"])];
  fill("#scores", scoreHeads(), scoreRows(false), byRun);
  fill("#task-scores", scoreHeads(), scoreRows(true), byRun);
  find("#stderr").hidden = !scores.some((score) => Object.values(score.runs).flat().some((one) => "stderr" in one));
  const use = ([place, first, last]) => html("div", {}, ...(areSeveral ? [nameOf(runs[place]), ": "] : []), stepsText(first, last));
  const setRows = sets.map((set) => [capitalised(set.name), capitalised(set.source), set.uses.map(use)]);
  fill("#sets", ["Set", "Data", "Evaluated at"], setRows, "stacked");
  fill("#differences", ["Recipe key", ...runs.map(nameOf)], keyRows(differences), byRun);
  if (differences.length > MOST_DIFFERENCES_AT_TOP) find("main").after(html("div", { class: "panels" }, find("#differences")));
}

function fillMarks() {
  const marks = runs.flatMap((run) => run.marks.map((mark) => ({ ...mark, run })));
  const changes = (mark) => (mark.changes.length ? mark.changes.map((text) => html("div", {}, text)) : "no setting");
  const phases = marks.filter((mark) => mark.label).map((mark) => [nameOf(mark.run), mark.text, changes(mark)]);
  fill("#phases", ["Run", "Event", "What changed"], phases, "stacked", true);
  fill("#events", ["Run", "Event"], marks.filter((mark) => !mark.label).map((mark) => [nameOf(mark.run), mark.text]), "", true);
  const kinds = Object.keys(MARK_NAMES).filter((kind) => marks.some((mark) => mark.kind === kind));
  find("#key").append(...kinds.map((kind) =>
    html("span", {}, svg("svg", { width: 14, height: 14 }, markShape(kind, 6, 0, 14)), MARK_NAMES[kind])));
}

function groupOf({ title, is_folded, charts }) {
  const figureOf = (chart) => {
    chart.holder = html("div", { class: "holder" });
    const heading = html("h3", {}, chart.title + (chart.unit && ` (${chart.unit})`));
    const field = chart.field === chart.title ? [] : [html("code", { title: "The field in metrics.jsonl" }, chart.field)];
    return html("figure", {}, html("figcaption", {}, heading, " ", ...field, html("p", {}, chart.about)), chart.holder);
  };
  const grid = (kind, own) => (own.length ? [html("div", { class: kind }, ...own.map(figureOf))] : []);
  const section = html(
    "details", is_folded ? {} : { open: "" }, html("summary", {}, html("h2", {}, title)),
    ...grid("charts large", charts.filter((chart) => chart.is_large)),
    ...grid("charts", charts.filter((chart) => !chart.is_large)),
  );
  // Groups of a few charts stand side by side.
  if (!is_folded) section.style.flex = `${charts.length} 1 ${charts.length * 314 - 24}px`;
  section.addEventListener("toggle", drawCharts);
  return section;
}

// Draws the charts of open groups, unless their width and the options are as they were.
function drawCharts() {
  const view = { runs, along: find("#by-tokens").checked ? TOKENS : STEP, logarithmic: find("#log-scale").checked };
  const options = [view.along, view.logarithmic, ...runs.map((run) => run.shown.checked)].join();
  const charts = groups.flatMap((group) => group.charts).filter((chart) => chart.holder.closest("details").open);
  const widths = charts.map((chart) => chart.holder.clientWidth);
  charts.forEach((chart, place) => {
    if (!widths[place] || chart.drawn === `${widths[place]},${options}`) return;
    chart.drawn = `${widths[place]},${options}`;
    chart.holder.replaceChildren(...drawChart(chart, widths[place], view));
  });
}

function withImages([prompt, expected, answer, result, ...images]) {
  const shown = images.map(([name, url]) => (url ? html("img", { src: url, alt: name, title: name }) : note(name)));
  return [images.length ? [html("div", {}, ...shown), prompt] : prompt, expected, answer, result];
}

function answersOf(run, place) {
  const choice = html("select", { "aria-label": "Split and step" }, ...run.answers.map(({ label }) => html("option", {}, label)));
  const holder = html("div", { class: "scroll" }), remark = html("span", { class: "note" });
  function show() {
    const { rows, count } = run.answers[choice.selectedIndex], hasExpected = rows.some((cells) => cells[1]);
    const shown = (cells) => cells.filter((_, column) => hasExpected || column !== 1);
    holder.replaceChildren(table(shown(["Prompt", "Expected", "Answer", "Result"]), rows.map(withImages).map(shown), "stacked"));
    remark.textContent = rows.length < count ? `These are the first ${rows.length} of ${counted(count)}. All are in answers.jsonl.` : "";
  }
  choice.selectedIndex = run.answers.length - 1;
  choice.addEventListener("change", show);
  show();
  const heading = html("h2", {}, "Generated answers", ...(areSeveral ? [" of ", nameOf(run)] : []));
  return html("details", place ? {} : { open: "" }, html("summary", {}, heading), html("p", {}, choice, " ", remark), holder);
}

runs.forEach((run, place) => {
  run.colour = colourOf(place, runs.length);
  run.shown = html("input", { type: "checkbox", checked: "", style: `accent-color: ${run.colour}` });
});
fillSummary();
fillMarks();
const [losses, ...otherGroups] = groups.map(groupOf);
find("#losses").append(losses);
find("#other-groups").append(...otherGroups);
find("#answers").append(...runs.filter((run) => run.answers.length).map(answersOf));
find("#shared h2").textContent = areSeveral ? "Settings that all runs share" : "Recipe";
fill("#shared", ["Recipe key", "Value"], keyRows(shared));
drawCharts();
document.addEventListener("change", drawCharts);
window.addEventListener("resize", drawCharts);
document.addEventListener("pointerdown", () => document.querySelectorAll(".reading").forEach((one) => one.replaceChildren()), true);
requestAnimationFrame(drawCharts);  // a scroll bar may have appeared
