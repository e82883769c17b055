// One stay on a page: what the reader has chosen there, and the loop that keeps it up to date.
const REFRESH_MS = 2000;
const INCOMPLETE_MS = 50;

class Visit {
  constructor(view, keys) {
    this.view = view;
    this.keys = keys;
    this.isOver = false;
    this.answers = new Map(); // the latest by topic, to show through an outage
    this.wake = () => {};
  }

  // Choices are kept in the address, so that Back, a reload and a copied link bring them back.
  remember(choices) {
    for (const [key, choice] of Object.entries(choices)) {
      this.keys.delete(key);
      for (const value of [choice].flat()) {
        if (value != null && value !== "") this.keys.append(key, value);
      }
    }
    if (!this.isOver) history.replaceState(history.state, "", link(this.view, this.keys));
  }

  // A whole number of 0 or more from the address, or null.
  count(key) {
    return /^\d{1,15}$/.test(this.keys.get(key)) ? Number(this.keys.get(key)) : null;
  }

  // Gives {value} or {problem}, so that one request that fails does not hide the answers to the others.
  async ask(topic, asking) {
    try {
      const value = await asking;
      this.answers.set(topic, value);
      if (value.complete === false) this.isComplete = false;
      return { value };
    } catch (error) {
      if (error instanceof NeedsToken) throw error;
      if (error instanceof Outage) this.outage = error.message;
      else this.answers.delete(topic);
      return this.answers.has(topic) ? { value: this.answers.get(topic) } : { problem: error.message };
    }
  }

  askOfRun(name, rest, query = {}) {
    return this.ask(JSON.stringify([name, rest]), getOfRun(name, rest, query));
  }

  refreshNow() {
    this.isDue = true;
    this.wake();
  }

  // Calls `refresh` until the visit ends. Throws NeedsToken.
  async follow(refresh) {
    const scrolledTo = history.state?.scrolledTo ?? 0;
    await this.refreshOnce(refresh);
    if (!this.isOver && scrolledTo) scrollTo(0, scrolledTo);
    while (!this.isOver) {
      if (!this.isDue) await this.pause();
      if (!this.isOver && (this.isDue || !document.hidden)) await this.refreshOnce(refresh);
    }
  }

  pause() {
    return new Promise((wake) => {
      this.wake = wake;
      if (!REPORT) setTimeout(wake, this.isComplete || this.outage ? REFRESH_MS : INCOMPLETE_MS);
    });
  }

  async refreshOnce(refresh) {
    Object.assign(this, { isDue: false, isComplete: true, outage: null });
    await refresh();
    if (this.isOver) return;
    if (this.outage) {
      const age = this.updated ? ` The page is as of ${this.updated.toLocaleTimeString()}.` : "";
      say("page", this.outage + age, { isBad: true });
      return;
    }
    this.updated = new Date();
    if (this.isComplete) unsay("page");
    else say("page", "Still reading. What is shown is not all yet.");
  }

  end() {
    this.isOver = true;
    this.wake();
    unsay("page");
  }
}

const listLink = () => html("p", { "data-key": "list" }, html("a", { href: "#/runs" }, "Go to the list of runs"));
const messagePage = (title, text) => ({ title, parts: [html("h1", {}, title), faint(text), listLink()], refresh() {} });
