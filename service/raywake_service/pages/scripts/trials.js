// The sweep that a run is a trial of.
function trialsPart(run) {
  if (!run.trial_of) return null;
  const { monitor, search, space, trials } = run.trial_of;
  const nameOf = (trial) => run.name.replace(/[^/]*$/, trial.name);
  const hasPage = (trial) => (REPORT ? REPORT.runs.some((other) => other.name === nameOf(trial)) : trial.has_run);
  const label = (trial) => {
    if (nameOf(trial) === run.name) return html("b", {}, trial.name);
    return hasPage(trial) ? html("a", { href: link("run", { name: nameOf(trial) }) }, trial.name) : trial.name;
  };
  const keys = Object.keys(space);
  const rows = trials.map((trial) => [trial.name, [
    [label(trial), " ", trial.best && badge("best")],
    html("span", { title: trial.error }, badge(trial.status)),
    number(trial.score),
    number(trial.step),
    ...keys.map((key) => wrappedIfLong(trial.settings[key]))]]);
  const compared = trials.filter(hasPage).map((trial) => ["name", nameOf(trial)]);
  return [
    heading("Trials of this sweep"),
    faint(`By ${search} search, over ${keys.map((key) => `${key}=${space[key]}`).join(", ")}. `,
      compared.length > 1 && html("a", { href: link("compare", compared) }, "Compare their curves")),
    table(["Trial", "Status", monitor, "Validated at", ...keys], rows, true)];
}
