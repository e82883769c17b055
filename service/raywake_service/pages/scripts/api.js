// Where the pages get their data: from the API, or in a report from the file itself.
const REPORT = JSON.parse(document.getElementById("answers").textContent);
const PATIENCE_MS = 20000; // for an answer that the page is waiting for

class NeedsToken extends Error {}
class Outage extends Error {} // of the service, its storage or its cluster: what was read before still holds

async function request(route, { method = "GET", signal } = {}) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const response = await fetch(`v1/${route}`, { method, headers, signal }).catch(noAnswer);
  if (response.ok) return response;
  const problem = await response.json().catch(() => null); // a proxy's own error is not JSON
  const text = problem?.detail ?? `The service answers with status ${response.status}.`;
  if (response.status === 401) throw new NeedsToken(text);
  throw response.status >= 500 ? new Outage(text) : new Error(text);
}

function noAnswer() {
  throw new Outage("The service does not answer.");
}

async function get(route, query = {}) {
  const separator = route.includes("?") ? "&" : "?";
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const response = await request(`${route}${separator}${new URLSearchParams(query)}`, { signal });
  return response.json().catch(noAnswer);
}

function runRoute(name, rest) {
  const slash = name.lastIndexOf("/");
  const query = slash < 0 ? "" : `?${new URLSearchParams({ folder: name.slice(0, slash) })}`;
  return `runs/${encodeURIComponent(name.slice(slash + 1))}${rest}${query}`;
}

async function getOfRun(name, rest, query) {
  if (!REPORT) return get(runRoute(name, rest), query);
  const answers = new Map(REPORT.answers).get(name);
  if (!answers) throw new Error(`There is no run '${name}' in this report.`);
  return answers[rest];
}

async function getRuns(query) {
  if (!REPORT) return get("runs", { ...query, nested: true });
  const runs = new Map(REPORT.runs.map((run) => [run.name, run]));
  const names = REPORT.orders[query.sort].filter((name) => name.toLowerCase().includes(query.contains.toLowerCase()));
  const shown = names.slice(query.offset, query.offset + query.limit);
  return { runs: shown.map((name) => runs.get(name)), total: names.length, complete: true };
}

// An <img> cannot send the token, so a picture is fetched. The caller revokes the URL.
async function getPictureUrl(name, key, step) {
  if (REPORT) return getOfRun(name, `/images/${key}/${step}`);
  const response = await request(runRoute(name, `/images/${encodeURIComponent(key)}/${step}`));
  return URL.createObjectURL(await response.blob().catch(noAnswer));
}
