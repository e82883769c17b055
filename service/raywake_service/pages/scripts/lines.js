// The lines of a plot. A line is {label, steps, values, notFinite, colour, dash}, and may have `means`.
// `colour` and `dash` are numbers, and no two numbers look the same.
const NAMED_COLOURS = 8; // in the style sheet
const GOLDEN_ANGLE = 137.508;

function colourOf(line) {
  if (line.colour < NAMED_COLOURS) return { class: `c${line.colour}` };
  return { color: `hsl(${((line.colour * GOLDEN_ANGLE + 160) % 360).toFixed()} 70% 42%)` };
}

// Solid, dashed, dotted, and then a dash with more and more dots.
function dashesOf(line) {
  return ["none", "6 4", "0.5 3.5"][line.dash] ?? `7 4${" 0.5 4".repeat(line.dash - 2)}`;
}

// A plot for each metric, with all the runs and weights that have it. `runs` is [{name, metrics}, ...].
// Among several runs the colour tells the run, and the dashes the weights. In one, the colour tells the weights.
function plotsOf(runs, isWanted) {
  const plots = new Map();
  const allWeights = ["ema", "base"];
  const isComparison = runs.length > 1;
  runs.forEach(({ name: run, metrics }, runIndex) => {
    const names = new Set([...Object.keys(metrics?.series ?? {}), ...Object.keys(metrics?.not_finite ?? {})]);
    for (const name of [...names].filter(isWanted)) {
      const { title, weights } = metricParts(name);
      if (weights && !allWeights.includes(weights)) allWeights.push(weights);
      const weightsIndex = Math.max(0, allWeights.indexOf(weights));
      const of = (byName) => (Object.hasOwn(byName, name) ? byName[name] : null);
      if (!plots.has(title)) plots.set(title, { title, isScore: weights !== null, lines: [] });
      plots.get(title).lines.push({
        ...(of(metrics.series) ?? { steps: [], values: [] }),
        means: of(metrics.means),
        notFinite: of(metrics.not_finite) ?? [],
        label: [isComparison && run, weightsName(weights)].filter(Boolean).join(" "),
        colour: isComparison ? runIndex : weightsIndex,
        dash: isComparison ? weightsIndex : 0,
      });
    }
  });
  return [...plots.values()].sort((a, b) => b.isScore - a.isScore);
}

// An exponential moving average, corrected for its start, as in TensorBoard.
function smoothed(line, weight) {
  const { steps, values } = line.means ?? line;
  let [sum, total] = [0, 0];
  return {
    steps,
    values: values.map((value) => {
      sum = sum * weight + value;
      total = total * weight + 1;
      return sum / total;
    }),
  };
}

// The points from step `low` to step `high`, and one more on each side.
function pointsAround(curve, low, high) {
  const { steps, values } = curve;
  const isNear = (at) => (steps[at + 1] ?? Infinity) > low && (steps[at - 1] ?? -Infinity) < high;
  return steps.map((step, at) => ({ step, value: values[at] })).filter((_, at) => isNear(at));
}

// The stretches of points that a line may join: none crosses a value that is not finite or cannot be drawn.
function stretchesOf(points, notFinite, canDraw) {
  const stretches = [[]];
  let passed = 0;
  for (const point of points) {
    const before = passed;
    while (notFinite[passed] < point.step) passed++;
    if (passed > before || !canDraw(point.value)) stretches.push([]);
    if (canDraw(point.value)) stretches.at(-1).push(point);
  }
  return stretches.filter((stretch) => stretch.length > 0);
}

// The step from which a line has had no finite value, if its last one is not finite.
const notFiniteSince = (line) => line.notFinite.find((step) => step > (line.steps.at(-1) ?? -Infinity));

// The line's point that is nearest to a step, with null for a value that is not finite.
function pointNear(line, target) {
  const points = [
    ...line.steps.map((step, at) => ({ step, value: line.values[at] })),
    ...line.notFinite.map((step) => ({ step, value: null })),
  ];
  return points.reduce((best, point) => (Math.abs(point.step - target) < Math.abs(best.step - target) ? point : best));
}
