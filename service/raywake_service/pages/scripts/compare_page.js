// Several runs side by side. One that cannot be read is named, and the others are shown.
function comparePage(visit) {
  const names = [...new Set(visit.keys.getAll("name").filter(Boolean))];
  if (!names.length) return messagePage("Comparison", "No runs are chosen. Tick two or more in the list.");
  const top = slot((runs, notes) => [warnings(notes), runs.length ? runsTable(runs) : listLink()]);
  const [plots, configs] = [charts(visit), slot(differencesTable)];
  const other = html("details", { hidden: true }, html("summary", {}, "Other metrics"), plots.other);

  async function read(name) {
    const [run, metrics] = await Promise.all([visit.askOfRun(name, ""), visit.askOfRun(name, "/metrics", plots.query())]);
    const notes = [
      run.problem, metrics.problem, run.value?.status === "unreadable" && run.value.error,
      ...(run.value?.warnings ?? []), ...(metrics.value?.warnings ?? [])];
    const named = (note) => (note.includes(name) ? note : `${name}: ${note}`);
    return { name, run: run.value, metrics: metrics.value, notes: notes.filter(Boolean).map(named) };
  }

  async function refresh() {
    const items = await Promise.all(names.map(read));
    const runs = items.map((item) => item.run).filter(Boolean);
    top.show(runs, items.flatMap((item) => item.notes));
    plots.show(items);
    other.hidden = plots.other.childElementCount === 0;
    configs.show(runs.filter((run) => run.config));
  }

  return { title: "Comparison", parts: [html("h1", {}, "Comparison"), top, plots.controls, plots.main, configs, other], refresh };
}
