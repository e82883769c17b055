// The list of runs. Each page has this form: it gives its parts, and the function that fills them anew.
const PAGE_SIZE = 50;
const LATEST_JOBS = 5;

function listPage(visit) {
  const ticked = new Set(visit.keys.getAll("tick"));
  const query = () => ({
    contains: visit.keys.get("find") ?? "",
    sort: /^-?(name|status|best|step|task)$/.test(visit.keys.get("sort")) ? visit.keys.get("sort") : "name",
    offset: visit.count("offset") ?? 0,
    limit: PAGE_SIZE,
  });
  let shown = null; // the latest answer, with the query that it is for

  function choose(choices) {
    visit.remember({ offset: null, ...choices });
    visit.refreshNow();
  }

  function tick(names, isTicked) {
    for (const name of names) ticked[isTicked ? "add" : "delete"](name);
    visit.remember({ tick: [...ticked] });
    draw();
  }

  const tickBox = (name) => html("input", {
    type: "checkbox", "aria-label": `Compare ${name}`, checked: ticked.has(name),
    onchange: (event) => tick([name], event.target.checked),
  });
  const find = html("input", {
    type: "search", placeholder: "Find by name or folder", "aria-label": "Find by name or folder",
    value: query().contains, oninput: () => choose({ find: find.value }),
  });
  const ticks = slot(() => [
    button("Compare", () => (location.hash = link("compare", [...ticked].map((name) => ["name", name]))),
      { disabled: ticked.size < 2 }),
    ticked.size > 0 && [` ${ticked.size} ticked `, button("Clear", () => tick([...ticked], false))]]);
  const runs = slot(({ value: page, problem, contains, sort, offset }) => {
    if (!page) return warnings([problem]);
    if (!page.total) return faint(contains ? "No run has that in its name." : "There is no run here.");
    const turn = (label, to, isPossible) => button(label, () => choose({ offset: to || null }), { disabled: !isPossible });
    const hasPages = page.total > PAGE_SIZE;
    return [
      runsTable(page.runs, { sort, tickBox, onsort: (order) => choose({ sort: order }) }),
      html("div", { class: "bar" },
        hasPages && [
          turn("Previous page", Math.max(0, offset - PAGE_SIZE), offset > 0),
          turn("Next page", offset + PAGE_SIZE, offset + PAGE_SIZE < page.total)],
        html("span", { class: "faint" },
          hasPages && `${number(offset + 1)} to ${number(offset + page.runs.length)} of `, `${number(page.total)} in all`))];
  });
  const jobs = slot(jobsTable);

  function draw() {
    ticks.show();
    if (shown) runs.show(shown);
  }

  async function refresh() {
    const asked = query();
    const [answer, latest] = await Promise.all([
      visit.ask(JSON.stringify(asked), getRuns(asked)),
      visit.ask("jobs", REPORT ? [] : get("jobs", { latest: LATEST_JOBS }))]);
    jobs.show((latest.value ?? []).toReversed());
    if (JSON.stringify(asked) !== JSON.stringify(query())) return;
    const isPastTheEnd = answer.value?.complete && asked.offset > 0 && asked.offset >= answer.value.total;
    if (isPastTheEnd) return choose({});
    shown = { ...answer, ...asked };
    draw();
  }

  draw();
  return { parts: [html("h1", {}, "Runs"), html("div", { class: "bar" }, find, ticks), runs, jobs], refresh };
}
