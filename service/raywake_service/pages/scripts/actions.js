// A run's Stop or Resume button, where the service says that it would work; elsewhere, the reason.
const RECHECK_MS = 10000; // the cluster may have come or gone
const ACTIONS = {
  stop: { label: "Stop", doing: "Stopping", done: "is told to save and end" },
  resume: { label: "Resume", doing: "Resuming", done: "is submitted again" },
};

function actionsBar(visit, name) {
  const node = html("div", { class: "actions" });
  let state = null; // of the run: an offer holds only for the state in which it was made
  let offer = {};
  let checked = -Infinity;
  let isChecking = false;
  let underWay = null; // the action that was ordered, until it fails or the run's state changes

  // Apart from the page's own refresh, which must not wait for a cluster that is down.
  async function check() {
    const asked = state;
    isChecking = true;
    const answer = await getOfRun(name, "/actions").catch(() => null); // the page tells of an outage
    isChecking = false;
    if (!answer || visit.isOver) return;
    if (asked !== state) return check();
    if (node.inert) underWay = null;
    [offer, checked, node.inert] = [answer, Date.now(), false];
    draw();
  }

  async function order(kind) {
    const { label, doing, done } = ACTIONS[kind];
    const topic = `action on ${name}`;
    if (underWay || !confirm(`${label} ${name}?`)) return;
    underWay = kind;
    draw();
    say(topic, `${doing} ${name}…`);
    try {
      await request(runRoute(name, `/${kind}`), { method: "POST" });
      sayDone(topic, `${name} ${done}.`);
    } catch (error) {
      sayFailed(topic, `Cannot ${kind} ${name}. ${error.message}`);
      [underWay, checked] = [null, -Infinity];
      draw();
    }
    visit.refreshNow();
  }

  function draw() {
    render(node, Object.entries(ACTIONS).map(([kind, { label, doing }]) => {
      if (underWay === kind) return button(`${doing}…`, null, { "data-key": label, "aria-disabled": "true" });
      if (!offer[kind]) return null;
      if (offer[kind].possible) return button(label, () => order(kind));
      return faint(`${label} is not possible from here. ${offer[kind].reason}`);
    }));
  }

  node.show = (run) => {
    if (REPORT) return;
    const now = JSON.stringify([run?.status, run?.job?.id, run?.job?.exit_status]);
    if (now !== state) {
      // The old offer keeps its place until the new one comes, so that the page does not jump twice.
      [state, checked, node.inert] = [now, -Infinity, true];
    }
    node.hidden = !run;
    if (run && !isChecking && Date.now() - checked > RECHECK_MS) check();
  };
  return node;
}
