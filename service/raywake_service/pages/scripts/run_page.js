// The page of one run.
function runPage(visit) {
  const name = visit.keys.get("name");
  if (!name) return messagePage("Run", "This address names no run.");
  const [top, actions, plots] = [slot(runHead), actionsBar(visit, name), charts(visit)];
  const [picturesHeading, pictures] = [slot((any) => any && heading("Pictures")), gallery(pictureFigure)];
  const [kept, test, config] = [slot(checkpointsTable), slot(testTable), slot(configTable)];
  const [widthsHead, widths] = [slot(posthocHead), gallery(plotFigure)];
  const [restarts, trials, logs] = [slot(restartsNote), slot(trialsPart), logsPart()];
  const folded = (title, part, open = false) => html("details", { open }, html("summary", {}, title), part);
  const body = html("div", { hidden: true },
    trials, plots.controls, plots.main, restarts, picturesHeading, pictures, kept, test, widthsHead, widths,
    heading("More"), folded("Other metrics", plots.other), folded("Config", config), folded("Logs", logs, true));

  async function refresh() {
    const answers = await Promise.all([
      visit.askOfRun(name, ""),
      visit.askOfRun(name, "/metrics", plots.query()),
      visit.askOfRun(name, "/images"),
      visit.askOfRun(name, "/logs")]);
    const [run, metrics, images = [], files = []] = answers.map((answer) => answer.value);
    top.show(name, run, metrics, answers.map((answer) => answer.problem).filter(Boolean));
    actions.show(run);
    body.hidden = !run;
    if (!run) return;
    trials.show(run);
    plots.show([{ name, metrics }]);
    restarts.show(metrics?.restarts ?? []);
    picturesHeading.show(images.length > 0);
    pictures.show(images.map((item) => [item.key, { run: name, pictures: item }]));
    kept.show(run);
    test.show(run.test);
    widthsHead.show(run);
    widths.show(widthPlots(run.sweeps));
    config.show(run.config);
    logs.show(files);
  }

  top.show(name, null, null, []);
  return { title: name, parts: [top, actions, body], refresh };
}

function runHead(name, run, metrics, problems) {
  if (!run) return [html("h1", {}, name), warnings(problems), problems.length > 0 && listLink()];
  const isKnown = run.status !== "unreadable";
  const facts = [run.task, isKnown && `step ${number(run.step)}`, run.path, run.job && `job ${run.job.id}`];
  return [
    html("h1", {}, name, " ", badge(run.status)),
    faint(facts.filter(Boolean).join(" · ")),
    isKnown && bestCheckpoint(run),
    run.stop_reason && faint(`It ended early: ${run.stop_reason}`),
    run.error && html("p", { class: "error", "data-key": "error" }, run.error),
    warnings([...problems, ...run.warnings, ...(metrics?.warnings ?? [])])];
}

const restartsNote = (steps) =>
  steps.length > 0 && faint(`Restarts (dotted in the plots): from step ${steps.map((step) => number(step)).join("; from ")}`);

// Without a score there is no best, and `best` stands for the latest.
function bestCheckpoint(run) {
  const best = run.checkpoints.find((item) => item.best);
  if (!best) return faint("It has no checkpoint."); // so that the first one moves nothing
  const end = run.mode === "max" ? "highest" : "lowest";
  const text = run.best_score == null
    ? `Latest checkpoint: step ${number(best.step)}.`
    : `Best checkpoint: step ${number(best.step)}, with the ${end} ${run.monitor}, ${number(run.best_score)}.`;
  return html("p", { class: "best-checkpoint", "data-key": "best" }, text, " ", !REPORT && weightsButtons(run.name, best));
}

function posthocHead(run) {
  if (!run.sweeps.length && !run.config?.ema?.posthoc) return null;
  const best = run.sweeps.filter((sweep) => sweep.best).map((sweep) =>
    html("p", {}, `The best width by ${sweep.split} ${sweep.best.metric} is ${sweep.best.width} (${sweepLabel(sweep)}).`));
  const hint = !run.sweeps.length && faint("To fill this in: raywake eval RUN --sigma-rel 0.02,0.05,0.1,0.2");
  return [heading("Post-hoc averages"), best, hint];
}

// A log follows its end, unless the reader has scrolled up.
function logsPart() {
  const node = html("section");
  const texts = () => [...node.querySelectorAll("pre")];
  node.show = (files) => {
    const scrolledUp = texts().filter((text) => text.scrollTop + text.clientHeight < text.scrollHeight - 4);
    render(node, files.map((log) => html("div", { "data-key": log.name },
      faint(log.name, log.cut && " (its end)"), html("pre", {}, log.text))));
    for (const text of texts()) {
      if (!scrolledUp.includes(text)) text.scrollTop = text.scrollHeight;
    }
  };
  return node;
}
