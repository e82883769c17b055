// The picture of a plot: its grid, its lines and their marks.
const [WIDTH, HEIGHT] = [400, 200];
const [LEFT, RIGHT, TOP, BOTTOM] = [58, 382, 12, 178]; // the edges of the area that the lines are in
const MOST_DOTS = 30; // a line with more points has none
const MOST_UNNUMBERED = 4; // more colours get hard to tell apart, so each then has a number too

const isNumbered = (plot) => new Set(plot.lines.map((line) => line.colour)).size > MOST_UNNUMBERED;
const rounded = (place) => Number(place.toFixed(1));
const upright = (kind, at) => svg("line", { class: kind, x1: at, x2: at, y1: TOP, y2: BOTTOM });
const band = (kind, from, to) =>
  svg("rect", { class: kind, x: Math.min(from, to), width: Math.abs(to - from), y: TOP, height: BOTTOM - TOP });

// Fits the axes to the lines that are shown. `view` is {from, to, smoothing, isLog}, any of which may be absent.
function layOut(plot, shown) {
  const { view } = plot;
  const [first, last] = extent(plot.lines.flatMap((line) => [...line.steps, ...line.notFinite]));
  const low = view.from ?? Math.min(first, view.to ?? first);
  const high = view.to ?? Math.max(last, low);
  const x = linearAxis([low, high], LEFT, RIGHT, plot.across ? 0 : 1);
  const curves = shown.map((line) => ({
    line,
    points: pointsAround(line, low, high),
    smooth: view.smoothing ? pointsAround(smoothed(line, view.smoothing), low, high) : null,
  }));
  const values = curves.flatMap(({ points }) => {
    const inside = points.filter((point) => x.holds(point.step));
    return inside.length < 2 ? points : inside; // a line may cross the view with no point in it
  }).map((point) => point.value);
  const positive = values.filter((value) => value > 0);
  const isLog = Boolean(view.isLog) && positive.length > 0;
  const y = isLog ? logAxis(extent(positive), BOTTOM, TOP) : linearAxis(extent(values), BOTTOM, TOP);
  let note = null;
  if (view.isLog && positive.length < values.length) {
    note = isLog ? "Values of 0 or less are left out." : "No value is above 0, so the scale is linear.";
  }
  return { x, y, curves, note, lastStep: high, canDraw: (value) => !isLog || value > 0 };
}

function drawPlot(plot, layout) {
  const { x, y } = layout;
  const area = { x: LEFT - 4, y: 0, width: RIGHT - LEFT + 8, height: BOTTOM + 4 };
  return [
    tickLabels(y.ticks).map((label, at) => {
      const place = rounded(y.place(y.ticks[at]));
      return [
        svg("line", { class: "grid", x1: LEFT, x2: RIGHT, y1: place, y2: place }),
        svg("text", { class: "y", x: LEFT - 6, y: place + 4 }, label)];
    }),
    tickLabels(x.ticks).map((label, at) =>
      svg("text", { class: "x", x: rounded(x.place(x.ticks[at])), y: HEIGHT - 5 }, label)),
    (plot.restarts ?? []).filter(x.holds).map((step) => upright("restart", x.place(step))),
    // An inner <svg> cuts off what lies outside it.
    svg("svg", { ...area, viewBox: Object.values(area).join(" ") },
      layout.curves.map((curve) => drawLine(plot, layout, curve))),
  ];
}

function drawLine(plot, { x, y, canDraw }, { line, points, smooth }) {
  const [cx, cy] = [(point) => rounded(x.place(point.step)), (point) => rounded(y.place(point.value))];
  const path = (kind, some) => {
    const joined = (stretch) => `M${stretch.map((point) => `${cx(point)},${cy(point)}`).join("L")}h0`;
    const d = stretchesOf(some, line.notFinite, canDraw).map(joined).join("");
    return svg("path", { class: kind, "data-key": kind, d, "stroke-dasharray": dashesOf(line) });
  };
  const isVisible = (point) => x.holds(point.step) && canDraw(point.value);
  const dot = (point) => svg("circle", { cx: cx(point), cy: cy(point), r: point.step === plot.best?.at ? 5 : 2 });
  const dots = points.filter(isVisible);
  // Each line's number is at another place along it, so that those of close lines do not cover each other.
  const index = plot.lines.indexOf(line);
  const along = (smooth ?? points).filter(isVisible);
  const numbered = along[Math.floor(((index + 0.5) / plot.lines.length) * along.length)];
  return svg("g", { "data-key": line.label, ...colourOf(line) },
    smooth && path("raw", points),
    path("curve", smooth ?? points),
    dots.length <= MOST_DOTS && dots.map(dot),
    drawNotFinite(line, x),
    isNumbered(plot) && numbered &&
      svg("text", { class: "tag", x: cx(numbered), y: cy(numbered) + 4 }, line.colour + 1));
}

// Crosses along the top, and a shade from where the line has not come back.
function drawNotFinite(line, x) {
  const places = new Set(line.notFinite.filter(x.holds).map((step) => 8 * Math.round(x.place(step) / 8)));
  const crosses = [...places].map((place) => `M${Math.min(place, RIGHT) - 2.5},3l5,5m0,-5l-5,5`).join("");
  const since = notFiniteSince(line);
  return [
    places.size > 0 && svg("path", { class: "not-finite", "data-key": "not-finite", d: crosses }),
    since !== undefined && band("lost", x.place(since), x.place(line.notFinite.at(-1)))];
}
