// A plot that the reader can point at and drag across, with a legend that hides and singles out lines.
// `show` takes {title, lines, view}, and may take `restarts`, `onzoom`, `across` (if not steps) and `best`.
const SHORTEST_DRAG = 6;

function plotFigure() {
  const hidden = new Set(); // by label
  let plot, layout, shownAs;
  let pointedStep = null;
  let dragStart = null;
  let singledOut = null;

  const [title, note, legend] = [html("h3"), html("div"), html("figcaption")];
  const [drawing, overlay] = [svg("g"), svg("g")];
  const picture = svg("svg", { class: "plot", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img" }, drawing, overlay);
  const figure = html("figure", {}, title, picture, note, legend);

  function placeOf(event) {
    const box = picture.getBoundingClientRect();
    return Math.min(RIGHT, Math.max(LEFT, ((event.clientX - box.left) / box.width) * WIDTH));
  }

  picture.onpointerdown = (event) => {
    if (plot.onzoom && event.button === 0) {
      dragStart = layout.x.value(placeOf(event));
      picture.setPointerCapture(event.pointerId);
    }
    picture.onpointermove(event);
  };
  picture.onpointermove = (event) => {
    pointedStep = layout.x.value(placeOf(event));
    drawReadings();
  };
  picture.onpointerup = (event) => {
    const [start, end] = [dragStart, placeOf(event)];
    dragStart = null;
    if (start !== null && Math.abs(end - layout.x.place(start)) >= SHORTEST_DRAG) {
      const [from, to] = extent([start, layout.x.value(end)]);
      plot.onzoom(Math.max(0, Math.floor(from)), Math.ceil(to));
    }
    drawReadings();
  };
  picture.onpointerleave = picture.onpointercancel = (event) => {
    const wasTap = event.type === "pointerleave" && event.pointerType === "touch"; // its reading stays
    if (!wasTap) pointedStep = null;
    dragStart = null;
    drawReadings();
  };
  picture.ondblclick = () => plot.onzoom?.(null, null);

  function draw() {
    layout = layOut(plot, plot.lines.filter((line) => !hidden.has(line.label)));
    render(title, plot.title);
    picture.setAttribute("aria-label", `${plot.title}, by ${plot.across ?? "step"}`);
    render(drawing, drawPlot(plot, layout));
    render(note, layout.note && faint(layout.note));
    singleOut(singledOut);
    drawReadings();
  }

  function singleOut(label) {
    singledOut = label;
    for (const group of drawing.querySelectorAll("g[data-key]")) {
      group.classList.toggle("dimmed", label !== null && !hidden.has(label) && group.dataset.key !== label);
    }
  }

  function drawReadings() {
    const { x } = layout;
    render(overlay,
      pointedStep !== null && x.holds(pointedStep) && upright("cursor", x.place(pointedStep)),
      dragStart !== null && band("dragged", x.place(dragStart), x.place(pointedStep)));
    render(legend, plot.lines.map(legendEntry));
  }

  function reading(line) {
    const where = (step) => (plot.across ? `${step}` : number(step));
    if (pointedStep === null && plot.best) {
      const point = pointNear(line, plot.best.at);
      return `${score(point.value)} at ${where(point.step)}, ${plot.best.why}`;
    }
    const since = notFiniteSince(line);
    const isWhole = plot.view.from == null && plot.view.to == null;
    if (pointedStep === null && isWhole && since !== undefined) return `not finite since ${where(since)}`;
    const point = pointNear(line, pointedStep ?? layout.lastStep);
    return `${score(point.value)} at ${where(point.step)}`;
  }

  function legendEntry(line) {
    const sample = svg("svg", { viewBox: "0 0 36 8", ...colourOf(line) },
      svg("path", { d: "M1,4H35", "stroke-dasharray": dashesOf(line) }));
    const label = isNumbered(plot) ? `${line.colour + 1}. ${line.label}` : line.label;
    const text = reading(line);
    const parts = [sample, html("span", { class: "label" }, label), " ",
      html("span", { class: text.startsWith("not finite") ? "reading error" : "reading" }, text)];
    if (plot.lines.length === 1) return html("div", { class: "entry" }, parts);
    return html("button", {
      type: "button", class: "entry", title: "Show or hide this line", "data-key": line.label,
      "aria-pressed": String(!hidden.has(line.label)),
      onclick: () => {
        if (!hidden.delete(line.label)) hidden.add(line.label);
        draw();
      },
      onmouseenter: () => singleOut(line.label),
      onmouseleave: () => singleOut(null),
    }, parts);
  }

  figure.show = (data) => {
    const text = JSON.stringify(data);
    if (text === shownAs) return;
    [plot, shownAs] = [data, text];
    if (plot.lines.length === 1) hidden.clear(); // its entry is no button
    draw();
  };
  return figure;
}
