// Messages float over the page, so they are in view wherever it is scrolled to, and move nothing.
const BRIEF_MS = 15000;
const messages = new Map(); // by topic: a new message replaces that of its topic

// `onclose` gives the message a button. A brief one goes by itself.
function say(topic, text, { isBad = false, isBrief = false, onclose = null, closeLabel = "Close" } = {}) {
  const message = { text, isBad, onclose, closeLabel };
  messages.set(topic, message);
  drawMessages();
  if (isBrief) setTimeout(() => messages.get(topic) === message && unsay(topic), BRIEF_MS);
}

function unsay(topic) {
  messages.delete(topic);
  drawMessages();
}

const sayDone = (topic, text) => say(topic, text, { isBrief: true, onclose: () => unsay(topic) });
const sayFailed = (topic, text) => say(topic, text, { isBad: true, onclose: () => unsay(topic) });

function drawMessages() {
  render(document.getElementById("messages"), [...messages].map(([topic, message]) =>
    html("div", { class: message.isBad ? "message bad" : "message", "data-key": topic },
      html("p", {}, message.text), message.onclose && button(message.closeLabel, message.onclose))));
}
