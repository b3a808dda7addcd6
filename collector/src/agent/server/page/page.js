// Chooses a period and labels, and asks the agent for their graph.

const RETRY_MILLISECONDS = 2000;
// The agent takes the intervals whose start lies in a range. Times in seconds are not exact, so the range is wider.
const MARGIN = 0.001;

const part = (id) => document.getElementById(id);
const graph = new FlameGraph(part("graph"));
const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");

// `from` and `to` are the starts of the first and the last interval. `values` has each label's choices.
const state = { intervals: [], from: 0, to: 0, narrowing: new Map(), values: new Map(), request: null, retry: 0 };

class Refused extends Error {}

async function ask(path, signal) {
  const token = sessionStorage.getItem("token");
  const answer = await fetch(path, { signal, headers: token ? { Authorization: `Bearer ${token}` } : {} });
  if (answer.status === 401) throw new Refused(token ? "That is not the agent's token." : "");
  if (!answer.ok) throw new Error(await answer.text());
  return answer;
}

function fail(error) {
  if (error.name === "AbortError") return;
  part("message").textContent = error instanceof TypeError ? "The agent does not answer." : error.message;
  part("graph").hidden = true;
  if (error instanceof Refused) {
    sessionStorage.removeItem("token");
    part("controls").hidden = part("timeline").hidden = true;
    part("sign-in").hidden = false;
    part("token").focus();
  } else part("controls").hidden = false;
}

function query() {
  return new URLSearchParams([["from", state.from - MARGIN], ["to", state.to + MARGIN], ...state.narrowing]);
}

async function refresh() {
  clearTimeout(state.retry);
  const intervals = (state.intervals = await (await ask("page/intervals")).json());
  part("sign-in").hidden = true;
  part("controls").hidden = part("timeline").hidden = intervals.length === 0;
  if (intervals.length === 0) {
    state.retry = setTimeout(() => refresh().catch(fail), RETRY_MILLISECONDS);
    part("message").textContent = "The agent's first interval has not ended yet. It will appear here when it does.";
    return;
  }
  if (part("period").value !== "") {
    const last = intervals.at(-1);
    const since = last.start + last.duration - Number(part("period").value);
    state.from = (intervals.find(({ start, duration }) => start + duration / 2 >= since) ?? last).start;
    state.to = last.start;
  }
  await draw();
}

async function draw() {
  drawTimeline();
  state.request?.abort();
  state.request = new AbortController();
  part("graph").ariaBusy = true;
  const answer = await (await ask(`page/graph?${query()}`, state.request.signal)).json();
  drawFilters(answer.labels);
  part("message").textContent = "";
  Object.assign(part("graph"), { hidden: false, ariaBusy: false });
  graph.show(answer.graph);
}

function drawTimeline() {
  const isChosen = ({ start }) => state.from <= start && start <= state.to;
  const rate = ({ samples, duration }) => samples / (duration || 1);
  const highest = Math.max(...state.intervals.map(rate)) || 1;
  const bar = (interval) => {
    const { start, duration, samples } = interval;
    const title = `${clock(start)} to ${clock(start + duration)}, ${count(samples)} samples. Shift-click for a range.`;
    const button = element("button", { type: "button", title, ariaPressed: isChosen(interval) }, element("i"));
    button.firstChild.style.height = `${(100 * rate(interval)) / highest}%`;
    button.onclick = ({ shiftKey }) => {
      const anchor = shiftKey ? state.from : start;
      [state.from, state.to] = [Math.min(anchor, start), start < anchor ? state.to : start];
      part("period").value = "";
      draw().catch(fail);
    };
    return button;
  };
  replaceKeepingFocus(part("intervals"), state.intervals.map(bar), "button");
  const chosen = state.intervals.filter(isChosen);
  const last = chosen.at(-1);
  const times = last ? `${clock(chosen[0].start)} to ${clock(last.start + last.duration)}, ` : "";
  part("span").textContent = `${times}${chosen.length} of ${state.intervals.length} intervals`;
}

// A label that narrows the graph keeps its earlier choices, without their shares: the answer now has only one.
function drawFilters(labels) {
  const filter = ([key, values]) => {
    const chosen = state.narrowing.get(key);
    if (chosen === undefined) state.values.set(key, values);
    const choices = state.values.get(key);
    if (choices.length === 0) return [];
    const option = ([value, text, share]) =>
      element("option", { value }, chosen === undefined ? `${text} (${(100 * share).toFixed(1)}%)` : text);
    const select = element("select", { name: key }, element("option", { value: "" }, "All"), ...choices.map(option));
    select.value = chosen ?? "";
    select.onchange = () => {
      if (select.value === "") state.narrowing.delete(key);
      else state.narrowing.set(key, select.value);
      draw().catch(fail);
    };
    return [element("label", {}, `${key[0].toUpperCase()}${key.slice(1)} `, select)];
  };
  replaceKeepingFocus(part("filters"), labels.flatMap(filter), "select");
}

function replaceKeepingFocus(parent, children, tag) {
  const index = [...parent.querySelectorAll(tag)].indexOf(document.activeElement);
  parent.replaceChildren(...children);
  parent.querySelectorAll(tag)[index]?.focus();
}

// A plain link could not carry the token.
async function download() {
  const href = URL.createObjectURL(await (await ask(`debug/pprof/recent?${query()}`)).blob());
  const time = new Date(state.from * 1000).toISOString().replace(/[-:]|\.\d+/g, "");
  element("a", { href, download: `profile-${time}.pb.gz` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

part("period").onchange = part("refresh").onclick = () => refresh().catch(fail);
part("download").onclick = () => download().catch(fail);
part("sign-in").onsubmit = (event) => {
  event.preventDefault();
  // A header is sent as one byte for each character, and the agent compares the token's bytes in UTF-8.
  const bytes = new TextEncoder().encode(part("token").value.trim());
  sessionStorage.setItem("token", String.fromCharCode(...bytes));
  part("token").value = "";
  refresh().catch(fail);
};
refresh().catch(fail);
