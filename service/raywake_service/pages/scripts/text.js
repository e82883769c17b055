// How numbers, metrics and links to the pages are written.
const TITLES = new Map([
  ["train/loss", "Training loss"],
  ["train/lr", "Learning rate"],
  ["train/samples_per_s", "Samples a second"],
  ["train/tokens_per_s", "Tokens a second"],
  ["train/data_wait", "Share of time waiting for data"],
  ["train/data_ms", "Milliseconds a step: data"],
  ["train/forward_backward_ms", "Milliseconds a step: forward and backward"],
  ["train/exchange_ms", "Milliseconds a step: gradient exchange"],
  ["train/update_ms", "Milliseconds a step: update"],
  ["train/saving_ms", "Milliseconds a step: saving"],
]);

function number(value, digits = 4) {
  if (value == null) return "-";
  const size = Math.abs(value);
  if (size >= 1e12 || (size > 0 && size < 1e-3)) return Number(value.toPrecision(digits - 1)).toExponential();
  const isLong = size >= 10 ** (digits - 1);
  return value.toLocaleString("en", isLong ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });
}

// A metric that was NaN or infinite is stored as null. One that was not measured is undefined.
const score = (value) => (value === null ? "not finite" : number(value));
const weightsName = (name) => (name === "ema" ? "EMA" : name);

// SPLIT/WEIGHTS/NAME as a title and the weights. A training metric has no weights.
function metricParts(name) {
  const [split, weights, ...rest] = name.split("/");
  if (split === "train" || !rest.length) return { title: TITLES.get(name) ?? name, weights: null };
  return { title: `${split} ${rest.join("/")}`, weights };
}

function isMainMetric(name) {
  const isPhaseLoss = /^train\/[^/]+\/loss$/.test(name);
  const isScore = metricParts(name).weights !== null && name.split("/").length === 3;
  return TITLES.has(name) || isPhaseLoss || isScore;
}

const link = (view, keys) => `#/${view}?${new URLSearchParams(keys)}`;
const runLink = (name) => html("a", { href: link("run", { name }) }, name);
