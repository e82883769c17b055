// The axes of a plot. Each maps the values from `low` to `high` to the places from `start` to `end`.
const MOST_TICKS = 6;

function extent(values) {
  return values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
}

function linearAxis([low, high], start, end, smallestGap = 0) {
  if (low > high) [low, high] = [0, 1];
  if (high - low <= Math.abs(high) * 1e-9) {
    const margin = smallestGap || Math.abs(high) / 10 || 1;
    [low, high] = [low - margin, high + margin];
  }
  return {
    ticks: evenTicks(low, high, smallestGap),
    holds: (value) => low <= value && value <= high,
    place: (value) => start + ((value - low) / (high - low)) * (end - start),
    value: (place) => low + ((place - start) / (end - start)) * (high - low),
  };
}

function logAxis([low, high], start, end) {
  if (high / low < 1 + 1e-6) [low, high] = [low / 2, high * 2];
  const exponents = linearAxis([Math.log10(low), Math.log10(high)], start, end);
  return { ticks: logTicks(low, high), place: (value) => exponents.place(Math.log10(value)) };
}

function evenTicks(low, high, smallestGap) {
  const least = Math.max((high - low) / (MOST_TICKS - 1), smallestGap);
  const unit = 10 ** Math.floor(Math.log10(least));
  const gap = unit * [1, 2, 5, 10].find((factor) => unit * factor >= least);
  const ticks = Array.from({ length: MOST_TICKS }, (_, count) => (Math.ceil(low / gap) + count) * gap + 0);
  return ticks.filter((tick) => tick <= high + gap * 1e-9);
}

function logTicks(low, high) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const decades = Array.from({ length: last - first + 1 }, (_, count) => first + count);
  const times = (factors) => decades.flatMap((decade) => factors.map((factor) => Number(`${factor}e${decade}`)))
    .filter((tick) => low <= tick && tick <= high);
  const fine = times([1, 2, 5]);
  if (fine.length < 3) return evenTicks(low, high, 0);
  if (fine.length <= MOST_TICKS) return fine;
  const powers = times([1]);
  return powers.filter((_, at) => at % Math.ceil(powers.length / MOST_TICKS) === 0);
}

// With as many digits as it takes to tell the ticks apart.
function tickLabels(ticks) {
  for (let digits = 4; ; digits++) {
    const labels = ticks.map((tick) => number(tick, digits));
    if (new Set(labels).size === labels.length || digits === 12) return labels;
  }
}
