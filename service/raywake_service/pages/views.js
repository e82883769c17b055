// From the API's answers to elements.
const TITLES = new Map([
  ["train/loss", "Training loss"],
  ["train/lr", "Learning rate"],
  ["train/samples_per_s", "Samples a second"],
  ["train/tokens_per_s", "Tokens a second"],
  ["train/data_wait", "Share of time waiting for data"],
  ["train/data_ms", "Milliseconds a step: data"],
  ["train/forward_backward_ms", "Milliseconds a step: forward and backward"],
  ["train/exchange_ms", "Milliseconds a step: gradient exchange"],
  ["train/update_ms", "Milliseconds a step: update"],
  ["train/saving_ms", "Milliseconds a step: saving"],
]);

const link = (view, keys) => `#/${view}?${new URLSearchParams(keys)}`;
const runLink = (name) => html("a", { href: link("run", { name }) }, name);
const heading = (text) => html("h2", {}, text);
const weightsName = (name) => (name === "ema" ? "EMA" : name);

// SPLIT/WEIGHTS/NAME as [title, weights]; a training metric has no weights.
function parts(name) {
  const [split, weights, ...rest] = name.split("/");
  return split === "train" || !rest.length ? [TITLES.get(name) ?? name, null] : [`${split} ${rest.join("/")}`, weights];
}

// A plot for each metric, with all the runs and weights that have it. `runs` is [[name, metrics], ...].
function curves(runs, wanted) {
  const plots = new Map();
  const colours = ["ema", "base"];
  const several = runs.length > 1;
  runs.forEach(([run, metrics], index) => {
    for (const [name, series] of Object.entries(metrics.series).filter(([name]) => wanted(name))) {
      const [title, weights] = parts(name);
      if (weights && !colours.includes(weights)) colours.push(weights);
      const label = [several && run, weightsName(weights)].filter(Boolean).join(" ");
      const colour = several ? index : Math.max(0, colours.indexOf(weights));
      const line = { ...series, weights, label, colour, dashed: several && weights === "base" };
      plots.set(title, [...(plots.get(title) ?? []), line]);
    }
  });
  const restarts = several ? [] : runs[0][1].restarts;
  const isScore = ([, lines]) => lines.some((line) => line.weights);
  const scoresFirst = [...plots].sort((a, b) => isScore(b) - isScore(a));
  return html("div", { class: "plots" }, scoresFirst.map(([title, lines]) => plot(title, lines, restarts)));
}

const isPhaseLoss = (name) => /^train\/[^/]+\/loss$/.test(name);
const isMain = (name) => TITLES.has(name) || isPhaseLoss(name) || (parts(name)[1] !== null && name.split("/").length === 3);

function runsTable(runs, choose) {
  const best = (run) => (run.best_score == null ? "-" : `${number(run.best_score)} at step ${number(run.best_step)}`);
  return table([...(choose ? [""] : []), "Run", "Status", "Task", "Step", "Best", "By"], runs.map((run) => [
    ...(choose ? [choose(run.name)] : []),
    runLink(run.name), badge(run.status), run.task, number(run.step), best(run), run.monitor]));
}

function jobsTable(jobs) {
  const rows = jobs.map((job) => [runLink(job.run.split("/").at(-1)), badge(job.status), job.id,
    job.started && new Date(job.started).toLocaleString()]);
  return jobs.length > 0 && [heading("Latest jobs"), table(["Run", "Status", "Job", "Started"], rows)];
}

function head(run, restarts, controls) {
  const facts = [run.task, `step ${number(run.step)}`, run.path, run.job && `job ${run.job.id}`];
  const failedEarly = run.job?.status === "failed" && !run.error && "Its latest job has failed: see that job's log.";
  return [
    html("h1", {}, run.name, " ", badge(run.status), " ", controls),
    faint(facts.filter(Boolean).join(" · ")),
    run.stop_reason && faint(`It ended early: ${run.stop_reason}`),
    restarts.length > 0 && faint(`Restarts (dotted in the plots): from step ${restarts.map(number).join("; from ")}`),
    html("p", { class: "error" }, run.error ?? failedEarly)];
}

function checkpointsTable(run, download) {
  if (!run.checkpoints.length) return [heading("Checkpoints"), faint("There is none yet.")];
  const [title] = parts(run.monitor ?? "val/base/loss");
  const scored = run.checkpoints.flatMap((item) => Object.keys(item.metrics));
  const names = [...new Set(scored)].filter((name) => parts(name)[0] === title);
  const weights = (item, name) =>
    download ? button(weightsName(name), () => download(item.step, name), { title: "Download" }) : `${weightsName(name)} `;
  return [heading("Checkpoints"), table(["Step", ...names, "Weights", "Path"], run.checkpoints.map((item) => [
    [number(item.step), " ", item.best && badge("best")],
    ...names.map((name) => number(item.metrics[name])),
    item.weights.map((name) => weights(item, name)),
    item.path]), true)];
}

function testTable(test) {
  if (!test) return null;
  const cells = Object.entries(test).filter(([name]) => name !== "step").map(([name, value]) => [...parts(name), value]);
  const [titles, weights] = [0, 1].map((at) => [...new Set(cells.map((cell) => cell[at]))]);
  const value = (title, name) => number(cells.find((cell) => cell[0] === title && cell[1] === name)?.[2]);
  return [heading(`Test, with the checkpoint of step ${number(test.step)}`),
    table(["", ...weights.map(weightsName)], titles.map((title) => [title, ...weights.map((name) => value(title, name))]), true)];
}

function sweepPlots(sweeps, posthoc) {
  const plots = sweeps.flatMap((sweep) => Object.entries(sweep.scores).map(([metric, scores]) => {
    const points = Object.entries(scores).filter(([, value]) => value != null).sort(([a], [b]) => a - b);
    const label = `step ${number(sweep.step)}${sweep.recomputed_bn ? ", new BatchNorm statistics" : ""}:`;
    const line = { label, colour: 2, steps: points.map(([width]) => +width), values: points.map(([, value]) => value) };
    return points.length > 0 && !metric.includes("/") && plot(`${sweep.split} ${metric}, by sigma_rel`, [line], [], "width");
  }));
  const hint = faint("To fill this in: raywake eval RUN --sigma-rel 0.02,0.05,0.1,0.2");
  return (plots.length > 0 || posthoc) && [heading("Post-hoc averages"), plots.length ? html("div", { class: "plots" }, plots) : hint];
}

function flat(keys, prefix = "") {
  return Object.entries(keys ?? {}).flatMap(([key, value]) =>
    value?.constructor === Object ? flat(value, `${prefix}${key}.`) : [[prefix + key, JSON.stringify(value)]]);
}

function differences(runs) {
  const configs = runs.map((run) => new Map(flat(run.config)));
  const keys = [...new Set(configs.flatMap((config) => [...config.keys()]))].filter((key) => key !== "run.dir");
  const rows = keys.map((key) => [key, ...configs.map((config) => config.get(key) ?? "-")]);
  const differing = rows.filter((row) => new Set(row.slice(1)).size > 1);
  return [heading("Where the configs differ"),
    differing.length ? table(["Key", ...runs.map((run) => run.name)], differing) : faint("They are the same.")];
}
