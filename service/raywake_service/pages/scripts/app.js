// Shows the page that the address names, and asks for the token where the service needs one.
const PAGES = new Map([["runs", listPage], ["run", runPage], ["compare", comparePage]]);
const main = document.querySelector("main");
const signOutButton = document.getElementById("sign-out");
let currentVisit = null;

function address() {
  const home = REPORT?.runs.length === 1 ? link("run", { name: REPORT.runs[0].name }) : "#/runs";
  const [view, ...query] = (location.hash.length > 2 ? location.hash : home).slice(2).split("?");
  return [view, new URLSearchParams(query.join("?"))];
}

async function showPage() {
  currentVisit?.end();
  const visit = (currentVisit = new Visit(...address()));
  const page = PAGES.get(visit.view)?.(visit) ?? messagePage("Raywake", "There is no such page.");
  document.title = page.title ? `${page.title} · Raywake` : "Raywake";
  signOutButton.hidden = Boolean(REPORT) || !sessionStorage.getItem("token");
  main.replaceChildren(...page.parts);
  scrollTo(0, 0);
  try {
    await visit.follow(page.refresh);
  } catch (error) {
    if (visit.isOver) return;
    if (error instanceof NeedsToken) return signOut(sessionStorage.getItem("token") && "That token is refused.");
    say("page", `This page has failed: ${error.message}`, { isBad: true });
    throw error;
  }
}

// Forgets the token and all that was shown with it.
function signOut(reason) {
  currentVisit.end();
  sessionStorage.removeItem("token");
  for (const controller of downloads.values()) controller.abort();
  for (const topic of [...messages.keys()]) unsay(topic);
  signOutButton.hidden = true;
  document.title = "Raywake";

  const field = html("input", { type: "password", "aria-label": "Token", required: true, pattern: "[ -~]+" });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", field.value.trim());
    showPage();
  };
  main.replaceChildren(
    html("h1", {}, "This service needs a token"),
    html("form", { class: "bar", onsubmit }, field, html("button", {}, "Sign in")),
    html("p", { class: "error", role: "alert" }, reason));
  field.focus();
}

// The browser would restore the scroll position before the page has its content.
history.scrollRestoration = "manual";
const rememberScroll = () => history.replaceState({ scrolledTo: scrollY }, "");
addEventListener("click", rememberScroll, { capture: true });
addEventListener("beforeunload", rememberScroll);
addEventListener("hashchange", showPage);
document.addEventListener("visibilitychange", () => document.hidden || currentVisit.refreshNow());
signOutButton.onclick = () => signOut(null);
showPage();
