// The three pages, and where they get their data: from the API, or from the file itself in a report.
const REPORT = JSON.parse(document.getElementById("answers").textContent);
const REFRESH_MS = 2000;
const main = document.querySelector("main");
const notice = (text) => (document.getElementById("notice").textContent = text);
class NeedsToken extends Error {}

async function request(route, method = "GET") {
  const token = sessionStorage.getItem("token");
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const response = await fetch(`v1/${route}`, { method, headers }).catch(() => {
    throw new Error("The service does not answer.");
  });
  if (response.ok) return response;
  throw new (response.status === 401 ? NeedsToken : Error)((await response.json()).detail);
}

const get = async (route) => (await request(route)).json();
const runRoute = (name, rest) => `runs/${encodeURIComponent(name)}${rest}`;
const ofRun = (name, rest = "") => (REPORT ? new Map(REPORT.answers).get(name)[rest] : get(runRoute(name, rest)));
const attempt = (action) => (...given) => action(...given).catch((error) => alert(error.message));

const download = attempt(async (run, step, weights) => {
  const response = await request(runRoute(run, `/checkpoints/${step}/weights/${encodeURIComponent(weights)}`));
  const href = URL.createObjectURL(await response.blob());
  html("a", { href, download: `${run}-${step}-${weights}.safetensors` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
});

// Each page draws its frame, and returns the function that fills it anew.
function listPage(keys) {
  const chosen = new Set();
  const compare = button("Compare", () => (location.hash = link("compare", [...chosen].map((name) => ["name", name]))));
  const choose = (name) => html("input", {
    type: "checkbox", "aria-label": `Compare ${name}`, checked: chosen.has(name),
    onchange: (event) => {
      chosen[event.target.checked ? "add" : "delete"](name);
      compare.disabled = chosen.size < 2;
    },
  });
  compare.disabled = true;
  const find = html("input", { type: "search", placeholder: "Find by name", oninput: () => turn("") });
  let after = keys.get("after") ?? "";
  const turn = attempt((name) => ((after = name), refresh()));
  const jobs = slot(jobsTable);
  const runs = slot((page) => [
    page.runs.length ? runsTable(page.runs, choose) : faint("There is no run here."),
    html("div", { class: "bar" }, after !== "" && button("First page", () => turn("")),
      page.next && button("Next page", () => turn(page.next)), html("span", { class: "faint" }, `${number(page.total)} in all`))]);
  main.replaceChildren(html("h1", {}, "Runs"), html("div", { class: "bar" }, find, compare), runs, jobs);

  async function refresh() {
    const query = () => new URLSearchParams({ after, contains: find.value }).toString();
    const asked = query();
    const found = REPORT?.runs.filter((run) => run.name.toLowerCase().includes(find.value.toLowerCase()));
    const page = found ? { runs: found, total: found.length } : await get(`runs?${asked}`);
    if (asked === query()) runs.show(page);
    if (!REPORT) jobs.show((await get("jobs?latest=5")).reverse());
  }
  return refresh;
}

function runPage(keys) {
  const name = keys.get("name");
  const order = (verb) => button(verb, attempt(async () => {
    if (!confirm(`${verb} ${name}?`)) return;
    await request(runRoute(name, `/${verb.toLowerCase()}`), "POST");
    await refresh();
  }));
  const controls = (run) => !REPORT && (
    ["pending", "running"].includes(run.status) ? run.job && order("Stop") : run.config && run.status !== "finished" && order("Resume"));
  const top = slot((run, restarts) => head(run, restarts, controls(run)));
  const [plots, morePlots] = [isMain, (metric) => !isMain(metric)].map((wanted) => slot((metrics) => curves([[name, metrics]], wanted)));
  const kept = slot((run) => checkpointsTable(run, !REPORT && ((step, weights) => download(name, step, weights))));
  const [test, sweeps] = [slot(testTable), slot(sweepPlots)];
  const config = slot((stored) => table(["Key", "Value"], flat(stored)));
  const logs = slot((files) => files.map((log) => [faint(log.name + (log.cut ? " (its end)" : "")), html("pre", {}, log.text)]));
  const folded = (title, part, open = false) => html("details", { open }, html("summary", {}, title), part);
  main.replaceChildren(top, plots, kept, test, sweeps, heading("More"),
    folded("Other metrics", morePlots), folded("Config", config), folded("Logs", logs, true));
  document.title = `${name} · Raywake`;

  async function refresh() {
    const [run, metrics, files] = await Promise.all(["", "/metrics", "/logs"].map((rest) => ofRun(name, rest)));
    top.show(run, metrics.restarts);
    plots.show(metrics);
    morePlots.show(metrics);
    kept.show({ monitor: run.monitor, checkpoints: run.checkpoints });
    test.show(run.test);
    sweeps.show(run.sweeps, Boolean(run.config?.ema?.posthoc));
    config.show(run.config);
    // A log follows its end, unless the reader has scrolled up.
    const places = [...logs.querySelectorAll("pre")].map((log) =>
      (log.scrollTop + log.clientHeight < log.scrollHeight - 4 ? log.scrollTop : null));
    logs.show(files);
    logs.querySelectorAll("pre").forEach((log, at) => (log.scrollTop = places[at] ?? log.scrollHeight));
    return metrics.complete;
  }
  return refresh;
}

function comparePage(keys) {
  const names = keys.getAll("name");
  const [top, plots, configs] = [slot((runs) => runsTable(runs)), slot((runs) => curves(runs, isMain)), slot(differences)];
  main.replaceChildren(html("h1", {}, "Comparison"), top, heading("Curves"), plots, configs);
  return async () => {
    const [runs, metrics] = await Promise.all(["", "/metrics"].map((rest) => Promise.all(names.map((name) => ofRun(name, rest)))));
    top.show(runs);
    plots.show(names.map((name, at) => [name, metrics[at]]));
    configs.show(runs.map((run) => ({ name: run.name, config: run.config })));
    return metrics.every((item) => item.complete);
  };
}

function askForToken() {
  const field = html("input", { type: "password", "aria-label": "Token", required: true, pattern: "[ -~]+" });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", field.value.trim());
    show();
  };
  notice(sessionStorage.getItem("token") ? "That token is refused." : "");
  main.replaceChildren(html("h1", {}, "This service needs a token"),
    html("form", { class: "bar", onsubmit }, field, html("button", {}, "Sign in")));
  field.focus();
}

let shown = 0;
async function show() {
  const mine = ++shown;
  const alone = REPORT?.runs.length === 1 ? link("run", { name: REPORT.runs[0].name }) : "";
  const [view, query] = (location.hash || alone).slice(2).split("?");
  document.title = "Raywake";
  const refresh = (view === "run" ? runPage : view === "compare" ? comparePage : listPage)(new URLSearchParams(query));
  for (let first = true; mine === shown; first = false) {
    let complete = true;
    try {
      if (first || !document.hidden) complete = (await refresh()) ?? true;
      if (mine === shown) notice(complete ? "" : "Reading the history…");
    } catch (error) {
      if (mine !== shown) return;
      if (error instanceof NeedsToken) return askForToken();
      notice(error.message);
    }
    if (REPORT) return;
    await new Promise((resume) => setTimeout(resume, complete ? REFRESH_MS : 0));
  }
}

addEventListener("hashchange", show);
show();
