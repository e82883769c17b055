// The tables. A cell stays on one line unless it is `wrapped`, and a table that is too wide scrolls.
const LONGEST_UNWRAPPED = 28;

const wrapped = (...content) => html("div", { class: "wrapped" }, content);
const wrappedIfLong = (text) => (text?.length > LONGEST_UNWRAPPED ? wrapped(text) : text);

// `rows` is [[key, cells], ...]. A heading may be a whole <th>.
function table(headings, rows, isLong = false) {
  const head = headings.map((content) => (content?.tagName === "TH" ? content : html("th", {}, content)));
  const body = rows.map(([key, cells]) => html("tr", { "data-key": key }, cells.map((cell) => html("td", {}, cell))));
  return html("div", { class: isLong ? "table long" : "table", "data-key": "table" },
    html("table", {}, html("thead", {}, html("tr", {}, head)), html("tbody", {}, body)));
}

// With `list`, which is {sort, onsort, tickBox}, the headings sort the runs, and each can be ticked.
function runsTable(runs, list = null) {
  const columns = { name: "Run", status: "Status", best: "Best", step: "Step", task: "Task" };
  const headings = Object.entries(columns).map(([key, label]) => (list ? sortingHeading(key, label, list) : label));
  const rows = runs.map((run) => {
    const troubles = [run.status === "unreadable" && run.error, ...run.warnings].filter(Boolean);
    return [run.name, [
      ...(list ? [list.tickBox(run.name)] : []),
      wrapped(runLink(run.name)),
      html("span", { title: troubles.join("\n") || null }, badge(run.status), " ", run.warnings.length > 0 && badge("warning")),
      run.best_score == null ? "-" : [
        `${number(run.best_score)} at step ${number(run.best_step)} `, html("span", { class: "faint" }, run.monitor)],
      number(run.step),
      wrappedIfLong(run.task)]];
  });
  return table(list ? ["", ...headings] : headings, rows);
}

function sortingHeading(key, label, { sort, onsort }) {
  const direction = { [key]: "ascending", [`-${key}`]: "descending" }[sort];
  return html("th", { "aria-sort": direction }, button(label, () => onsort(sort === key ? `-${key}` : key)));
}

function jobsTable(jobs) {
  const rows = jobs.map((job) => [job.id, [
    wrapped(runLink(job.run.split("?")[0].split("/").at(-1))), badge(job.status), wrappedIfLong(job.id),
    job.started && new Date(job.started).toLocaleString()]]);
  return jobs.length > 0 && [heading("Latest jobs"), table(["Run", "Status", "Job", "Started"], rows)];
}

// The best comes first, since the table scrolls. The others follow, the newest first.
function checkpointsTable(run) {
  if (run.status === "unreadable") return null;
  if (!run.checkpoints.length) return [heading("Checkpoints"), faint("There is none.")];
  const { title } = metricParts(run.monitor ?? "val/base/loss");
  const scored = new Set(run.checkpoints.flatMap((item) => Object.keys(item.metrics)));
  const names = [...scored].filter((name) => metricParts(name).title === title);
  const isBest = (item) => item.best && run.best_score != null;
  const rows = run.checkpoints.toSorted((a, b) => isBest(b) - isBest(a) || b.step - a.step).map((item) => [item.step, [
    [number(item.step), " ", isBest(item) && badge("best")],
    ...names.map((name) => score(item.metrics[name])),
    weightsButtons(run.name, item),
    item.path]]);
  return [heading("Checkpoints"), table(["Step", ...names, "Weights", "Path"], rows, true)];
}

function testTable(test) {
  if (!test) return null;
  const cells = Object.entries(test).filter(([name]) => name !== "step")
    .map(([name, value]) => ({ ...metricParts(name), value }));
  const titles = [...new Set(cells.map((cell) => cell.title))];
  const weights = [...new Set(cells.map((cell) => cell.weights))];
  const value = (title, name) => score(cells.find((cell) => cell.title === title && cell.weights === name)?.value);
  const rows = titles.map((title) => [title, [wrappedIfLong(title), ...weights.map((name) => value(title, name))]]);
  return [heading(`Test, with the checkpoint of step ${number(test.step)}`),
    table(["", ...weights.map(weightsName)], rows, true)];
}

// A config as [[dotted key, value as text], ...].
function flatConfig(keys, prefix = "") {
  const text = (value) => (Array.isArray(value) ? `[${value.map(text).join(", ")}]` : JSON.stringify(value));
  const isSection = (value) => value !== null && typeof value === "object" && !Array.isArray(value);
  return Object.entries(keys ?? {}).flatMap(([key, value]) =>
    (isSection(value) ? flatConfig(value, `${prefix}${key}.`) : [[prefix + key, text(value)]]));
}

const textRows = (rows) => rows.map((cells) => [cells[0], cells.map(wrappedIfLong)]);
const configTable = (config) => table(["Key", "Value"], textRows(flatConfig(config)));

function differencesTable(runs) {
  if (runs.length < 2) return null;
  const configs = runs.map((run) => new Map(flatConfig(run.config)));
  const keys = [...new Set(configs.flatMap((config) => [...config.keys()]))].filter((key) => key !== "run.dir");
  // A section that is null in one run has keys of its own in another.
  const absent = (config, key) => ([...config.keys()].some((other) => other.startsWith(`${key}.`)) ? "{…}" : "not set");
  const rows = keys.map((key) => [key, ...configs.map((config) => config.get(key) ?? absent(config, key))]);
  const differing = rows.filter((row) => new Set(row.slice(1)).size > 1);
  const headings = ["Key", ...runs.map((run) => wrappedIfLong(run.name))];
  return [heading("Where the configs differ"),
    differing.length ? table(headings, textRows(differing)) : faint("They are the same.")];
}
