// A page's plots of metrics, and the controls that they share: the steps in view, smoothing and the scale.
const MOST_SMOOTHING = 99; // in hundredths

function charts(visit) {
  const view = {
    from: visit.count("from"),
    to: visit.count("to"),
    smoothing: Math.min(visit.count("smooth") ?? 0, MOST_SMOOTHING) / 100,
    isLog: visit.keys.has("log"),
  };
  const [main, other] = [gallery(plotFigure), gallery(plotFigure)];
  let runs = [];

  const smoothing = html("input", {
    type: "range", min: 0, max: MOST_SMOOTHING, value: Math.round(view.smoothing * 100),
    oninput: () => change({ smoothing: smoothing.value / 100 }),
    onchange: () => visit.remember({ smooth: Number(smoothing.value) || null }),
  });
  const scale = html("input", {
    type: "checkbox", checked: view.isLog,
    onchange: () => {
      change({ isLog: scale.checked });
      visit.remember({ log: scale.checked ? 1 : null });
    },
  });
  const stepIn = (field) => (field.value !== "" && field.validity.valid ? Number(field.value) : null);
  const [from, to] = ["From step", "To step"].map((label) => html("input", {
    type: "number", min: 0, max: 1e14, "aria-label": label, onchange: () => zoom(stepIn(from), stepIn(to)),
  }));
  const reset = button("Reset zoom", () => zoom(null, null));
  const amount = html("span", { class: "amount" });
  const controls = html("div", { class: "bar" },
    html("label", {}, "Smoothing", smoothing, amount), html("label", {}, scale, "Log scale"),
    html("span", { class: "steps" }, "Steps", from, "to", to), reset,
    html("span", { class: "faint" }, "Drag across a plot to zoom."));

  function setSpan(first, last) {
    const isBackwards = first !== null && last !== null && first > last;
    [view.from, view.to] = isBackwards ? [last, first] : [first, last];
    [from.value, to.value] = [view.from ?? "", view.to ?? ""];
    reset.disabled = first === null && last === null;
  }

  function zoom(first, last) {
    setSpan(first, last);
    draw();
    visit.remember({ from: view.from, to: view.to });
    visit.refreshNow(); // for the points that downsampling had left out
  }

  function change(choices) {
    Object.assign(view, choices);
    draw();
  }

  function draw() {
    const restarts = runs.length === 1 ? runs[0].metrics?.restarts : [];
    const items = (isWanted) =>
      plotsOf(runs, isWanted).map((plot) => [plot.title, { ...plot, view, restarts, onzoom: zoom }]);
    main.show(items(isMainMetric));
    other.show(items((name) => !isMainMetric(name)));
    render(amount, view.smoothing.toFixed(2));
    controls.hidden = main.childElementCount + other.childElementCount === 0;
  }

  setSpan(view.from, view.to);
  draw();
  return {
    controls, main, other,
    query: () => ({ ...(view.from !== null && { first: view.from }), ...(view.to !== null && { last: view.to }) }),
    show(shown) {
      runs = shown;
      draw();
    },
  };
}

// The scores of post-hoc averages by their width, as items for a gallery of plots.
function widthPlots(sweeps) {
  return sweeps.flatMap((sweep) => {
    const metrics = Object.entries(sweep.scores).filter(([metric]) => !metric.includes("/"));
    return metrics.flatMap(([metric, scores]) => {
      const points = Object.entries(scores).map(([width, value]) => ({ width: Number(width), value }))
        .filter((point) => Number.isFinite(point.width)).sort((a, b) => a.width - b.width);
      const finite = points.filter((point) => point.value !== null);
      const line = {
        label: sweepLabel(sweep), colour: 2, dash: 0,
        steps: finite.map((point) => point.width),
        values: finite.map((point) => point.value),
        notFinite: points.filter((point) => point.value === null).map((point) => point.width),
      };
      const best = sweep.best && sweep.best.width in scores &&
        { at: Number(sweep.best.width), why: sweep.best.metric === metric ? "the best" : `the best by ${sweep.best.metric}` };
      const title = `${sweep.split} ${metric}, by sigma_rel`;
      return points.length ? [[`${title} ${line.label}`, { title, lines: [line], view: {}, across: "width", best }]] : [];
    });
  });
}

const sweepLabel = (sweep) => `step ${number(sweep.step)}${sweep.recomputed_bn ? ", new BatchNorm statistics" : ""}`;
