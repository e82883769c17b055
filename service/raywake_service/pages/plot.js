// A line plot. Each line is {label, steps, values, colour, dashed}.
const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [400, 190, 52, 16, 10, 22];

function axis(values, from, to) {
  let low = values.reduce((a, b) => Math.min(a, b));
  let high = values.reduce((a, b) => Math.max(a, b));
  if (high - low <= Math.abs(high) * 1e-9) {
    const margin = Math.abs(high) / 10 || 1;
    [low, high] = [low - margin, high + margin];
  }
  const unit = 10 ** Math.floor(Math.log10((high - low) / 5));
  const gap = unit * [1, 2, 5, 10].find((factor) => (high - low) / (unit * factor) <= 5);
  const ticks = [0, 1, 2, 3, 4, 5].map((count) => (Math.ceil(low / gap) + count) * gap + 0);
  return {
    ticks: ticks.filter((tick) => tick <= high + gap * 1e-9),
    holds: (value) => low <= value && value <= high,
    place: (value) => +(from + ((value - low) / (high - low)) * (to - from)).toFixed(1),
    value: (place) => low + ((place - from) / (to - from)) * (high - low),
  };
}

function nearest(steps, step) {
  return steps.reduce((best, other, at) => (Math.abs(other - step) < Math.abs(steps[best] - step) ? at : best), 0);
}

function plot(title, lines, restarts = [], across = "step") {
  const x = axis(lines.flatMap((line) => line.steps), LEFT, WIDTH - RIGHT);
  const y = axis(lines.flatMap((line) => line.values), HEIGHT - BOTTOM, TOP);
  const upright = (kind, at) => svg("line", { class: kind, x1: at, x2: at, y1: TOP, y2: HEIGHT - BOTTOM });
  const drawn = (line) => {
    const points = line.steps.map((step, at) => [x.place(step), y.place(line.values[at])]);
    return svg("g", { class: `c${line.colour % 8}` },
      svg("polyline", { class: line.dashed && "dashed", points: points.join(" ") }),
      points.length <= 30 && points.map(([cx, cy]) => svg("circle", { cx, cy, r: 2 })));
  };
  const cursor = svg("g");
  const legend = html("figcaption");
  const read = (step) => {
    const picks = lines.map((line) => nearest(line.steps, step ?? line.steps.at(-1)));
    legend.replaceChildren(...lines.map((line, at) => html("span", { class: `c${line.colour % 8}` },
      `${line.dashed ? "╌" : "━"} ${line.label} ${number(line.values[picks[at]])}`,
      (step != null || across !== "step") && ` at ${number(line.steps[picks[at]])}`)));
    cursor.replaceChildren(...(step != null && x.holds(step) ? [upright("cursor", x.place(step))] : []));
  };
  const picture = svg("svg", {
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title}, by ${across}`,
      onpointermove: (event) => {
        const box = picture.getBoundingClientRect();
        read(x.value(((event.clientX - box.left) / box.width) * WIDTH));
      },
      onpointerleave: () => read(null),
    },
    y.ticks.map((tick) => [
      svg("line", { class: "grid", x1: LEFT, x2: WIDTH - RIGHT, y1: y.place(tick), y2: y.place(tick) }),
      svg("text", { x: LEFT - 6, y: y.place(tick) + 4, "text-anchor": "end" }, number(tick))]),
    x.ticks.map((tick) => svg("text", { x: x.place(tick), y: HEIGHT - 6, "text-anchor": "middle" }, number(tick))),
    restarts.filter(x.holds).map((step) => upright("restart", x.place(step))),
    lines.map(drawn), cursor);
  read(null);
  return html("figure", {}, html("h3", {}, title), picture, legend);
}
