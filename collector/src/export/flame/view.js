// The flame graph's controls: zoom, search, keys and tooltips.

const KEYS = "Click zooms · arrows move · Enter zooms · End follows the widest path · / searches · Esc resets";
// A frame that is selected is zoomed to at least so many pixels.
const LEAST_WIDTH = 8;
// The share that counts as all stacks.
const TRUNK = 0.97;

const count = (value) => value.toLocaleString("en-US");
const percent = (part, whole) => `${((100 * part) / (whole || 1)).toFixed(part > 0 && part < whole / 1e4 ? 4 : 2)}%`;

function amount(value, unit) {
  if (value === 0 || unit === "count" || unit === "") return count(value);
  if (unit !== "nanoseconds") return `${count(value)} ${unit}`;
  if (value >= 1e9) return `${(value / 1e9).toFixed(2)} s`;
  return value >= 1e6 ? `${(value / 1e6).toFixed(1)} ms` : `${(value / 1e3).toFixed(1)} µs`;
}

class FlameGraph {
  constructor(root) {
    const painter = (this.painter = new Painter(this));
    const text = (className) => element("span", { className });
    const parts = (this.parts = {
      heading: element("b", { className: "heading" }),
      legend: text("legend"),
      warnings: element("div", { className: "warnings", role: "note", tabIndex: 0 }),
      search: element("input", { type: "search", placeholder: "Search: text or regex", ariaLabel: "Search" }),
      matched: element("span", { className: "matched", role: "status" }),
      column: element("select", { className: "column" }),
      fold: element("input", { type: "checkbox", className: "fold" }),
      reset: element("button", { type: "button", className: "reset" }, "Reset zoom"),
      status: element("span", { className: "status", role: "status" }),
      depth: text("depth"),
      tooltip: element("div", { className: "tooltip", hidden: true }),
    });
    root.classList.add("flame");
    root.append(
      element("div", { className: "bar" }, parts.heading, parts.legend),
      parts.warnings,
      element(
        "div",
        { className: "bar" },
        parts.search,
        parts.matched,
        element("label", {}, "Widths ", parts.column),
        element("label", {}, parts.fold, " Fold recursion"),
        parts.reset,
      ),
      painter.scroller,
      element("div", { className: "bar foot" }, parts.status, parts.depth),
      parts.tooltip,
    );

    parts.search.oninput = () => this.search();
    parts.column.onchange = () => this.layOut();
    parts.fold.onchange = () => this.plant();
    parts.reset.onclick = () => this.reset();
    painter.canvas.onmousemove = (event) => this.hover(painter.nodeAt(event), event);
    painter.canvas.onmouseleave = () => this.hover(-1);
    painter.canvas.onclick = (event) => {
      const node = painter.nodeAt(event);
      if (node < 0) return;
      this.zoom((this.selected = node));
      painter.raise(node);
    };
    painter.scroller.onscroll = () => this.tree && this.paint();
    new ResizeObserver(() => this.tree && this.zoom(this.focus)).observe(painter.scroller);
    document.addEventListener("keydown", (event) => this.tree && this.press(event) && event.preventDefault());
  }

  // The search and the folding carry over from the graph before.
  show(data) {
    const { heading, legend, warnings, column, fold } = this.parts;
    this.data = data;
    this.whole = new Tree(data.nodes);
    heading.textContent = heading.title = data.heading;
    warnings.textContent = data.warnings.join("\n");
    warnings.hidden = data.warnings.length === 0;
    legend.replaceChildren(
      ...data.legend.map(([name, colour]) => {
        const swatch = element("i");
        swatch.style.background = colour;
        return element("span", {}, swatch, name);
      }),
    );
    const option = ({ name, isChoice }, value) => (isChoice ? [element("option", { value }, name)] : []);
    column.replaceChildren(...data.columns.flatMap(option));
    column.value = data.shown;
    column.parentNode.hidden = column.length < 2;
    // The colours of a comparison belong to the unfolded nodes.
    fold.parentNode.hidden = Boolean(data.compared);
    this.plant();
  }

  plant() {
    this.tree = this.parts.fold.checked ? this.whole.folded() : this.whole;
    [this.focus, this.selected] = [0, -1];
    this.layOut();
    this.reset();
  }

  layOut() {
    this.column = Number(this.parts.column.value);
    this.tree.layOut(this.column);
    while (this.focus > 0 && this.tree.total[this.focus] === 0) this.focus = this.tree.parent[this.focus];
    if (this.tree.total[this.selected] === 0) this.selected = -1;
    this.search();
  }

  // Names are full of brackets and stars, so the text is a pattern only if no name holds it as it stands.
  search() {
    const text = this.parts.search.value;
    const names = this.data.frames.map(([forms]) => forms[0] ?? "");
    this.isMatch = text ? names.map((name) => name.toLowerCase().includes(text.toLowerCase())) : null;
    if (text && !this.isMatch.includes(true)) {
      try {
        const pattern = new RegExp(text, "i");
        this.isMatch = names.map((name) => pattern.test(name));
      } catch {
        // It is still being typed, and matches nothing so far.
      }
    }
    const { tree } = this;
    if (text) this.isMatch[tree.frame[0]] = false;
    this.matches = text ? tree.outermost(0, this.isMatch).sort((a, b) => tree.total[b] - tree.total[a]) : [];
    this.zoom(this.focus);
  }

  zoom(node) {
    const { tree, matches } = this;
    this.focus = node;
    this.parts.reset.disabled = node === 0;
    const share = (nodes, top) => percent(nodes.reduce((sum, match) => sum + tree.total[match], 0), tree.total[top]);
    const found = [];
    if (matches.length > 0) {
      const place = matches.indexOf(this.selected) + 1;
      found.push(`${share(matches, 0)} matched`);
      if (node > 0) found.push(`${share(tree.outermost(node, this.isMatch), node)} of the zoomed frame`);
      found.push(place ? `${count(place)} of ${count(matches.length)}` : "Enter goes to each");
    } else if (this.isMatch) found.push("No match");
    this.parts.matched.textContent = found.join(" · ");
    this.painter.measure();
    this.paint();
  }

  // The callers that all stacks share can fill the window, so the view starts near the first fork.
  reset() {
    const { tree, painter } = this;
    this.selected = -1;
    painter.scroller.scrollTop = 0;
    this.zoom(0);
    let fork = 0;
    for (let next; (next = tree.widestCallee(fork)) !== fork && tree.total[next] > TRUNK * tree.total[0]; ) fork = next;
    painter.raise(fork);
  }

  // Zooms out or in as far as is needed to see the node.
  select(node) {
    const { tree } = this;
    const widest = (tree.total[node] * this.painter.sheet.clientWidth) / LEAST_WIDTH;
    let top = node;
    while (top > 0 && top !== this.focus && tree.total[tree.parent[top]] <= widest) top = tree.parent[top];
    this.selected = node;
    this.zoom(tree.holds(node, this.focus) ? this.focus : top);
    this.painter.scrollTo(node);
  }

  paint() {
    const { painter, parts, tree, selected } = this;
    painter.paint();
    this.hover(-1);
    const isPart = painter.first > 0 || painter.last + 1 < painter.rows;
    const rows = [painter.first, painter.last, painter.rows - 1].map(count);
    parts.depth.textContent = isPart ? `Depth ${rows[0]}–${rows[1]} of ${rows[2]}` : "";
    if (selected < 0) parts.status.textContent = tree.total[0] > 0 ? KEYS : "No samples.";
    else {
      const { name, source } = this.describe(selected);
      const total = this.cells(tree.total[selected], this.column).join(", ");
      parts.status.textContent = [total, name, source].filter(Boolean).join(" · ");
    }
  }

  describe(node) {
    const [forms, kind, file, binary] = this.data.frames[this.tree.frame[node]];
    const line = this.column === this.data.shown && this.tree.line[node];
    const source = this.data.paths[file] && this.data.paths[file] + (line ? `:${line}` : "");
    return { name: forms[0] ?? "", source, origin: [kind, this.data.paths[binary]].filter(Boolean).join(" · ") };
  }

  cells(value, column) {
    const { columns, compared, showsCosts } = this.data;
    const shown = showsCosts ? value / compared[column] : value;
    return [amount(shown, columns[column].unit), percent(value, this.tree.totals[column][0])];
  }

  hover(node, event) {
    const { tooltip } = this.parts;
    tooltip.hidden = node < 0;
    this.painter.canvas.style.cursor = node < 0 ? "" : "pointer";
    if (node < 0) return;
    const { tree, data } = this;
    const { name, source, origin } = this.describe(node);
    const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
    const rows = data.columns.map(({ name }, column) =>
      row("td", [name, ...[tree.totals, tree.own].flatMap((values) => this.cells(values[column][node], column))]),
    );
    rows[this.column].className = "shown";
    const notes = [source, origin];
    if (data.compared) {
      const [before, after] = tree.totals.map((total, side) => total[node] / data.compared[side]);
      const change = before > 0 ? `${after < before ? "" : "+"}${(100 * (after / before - 1)).toFixed(0)}%` : "new";
      const verdict = tree.colour[node] === data.palette.length >> 1 ? ", no clear change" : "";
      notes.unshift(`${change}${data.showsCosts ? "" : " in share"}${verdict}`);
    }
    tooltip.replaceChildren(
      element("b", {}, fit([name], 600)),
      ...notes.filter(Boolean).map((note) => element("div", {}, note)),
      element("table", {}, row("th", ["", "total", "", "self", ""]), ...rows),
    );
    const { clientX, clientY } = event;
    const above = clientY + 20 + tooltip.offsetHeight > innerHeight;
    tooltip.style.left = `${Math.max(0, Math.min(clientX + 12, innerWidth - tooltip.offsetWidth - 8))}px`;
    tooltip.style.top = `${Math.max(0, above ? clientY - 12 - tooltip.offsetHeight : clientY + 20)}px`;
  }

  // Returns whether the key was used.
  press({ key, target, ctrlKey, metaKey, altKey, shiftKey }) {
    const { tree, matches, parts, painter } = this;
    const isTyping = target.matches("input:not([type=checkbox])");
    if (ctrlKey || metaKey ? key === "f" : key === "/" && !isTyping) {
      parts.search.focus();
      parts.search.select();
    } else if (ctrlKey || metaKey || altKey || target.matches("select") || (isTyping && target !== parts.search)) {
      return false;
    } else if (key === "Escape") {
      if (target === parts.search || (this.focus === 0 && this.selected < 0)) {
        parts.search.value = "";
        this.search();
      } else this.reset();
      painter.scroller.focus();
    } else if (isTyping ? key === "Enter" : key.toLowerCase() === "n") {
      const place = matches.indexOf(this.selected);
      if (matches.length > 0) this.select(matches.at(shiftKey ? Math.max(place, 0) - 1 : (place + 1) % matches.length));
    } else if (isTyping || (key === "Enter" && target.matches("button, a"))) {
      return false;
    } else {
      let node = this.selected < 0 ? this.focus : this.selected;
      const sibling = (step) => {
        const siblings = node > 0 ? tree.callees(tree.parent[node]) : [];
        return siblings[siblings.indexOf(node) + step] ?? node;
      };
      if (key === "Enter") this.focus = node;
      else if (key === "Home") node = 0;
      else if (key === "End") while (tree.widestCallee(node) !== node) node = tree.widestCallee(node);
      else if (key === "ArrowUp") node = Math.max(tree.parent[node], 0);
      else if (key === "ArrowDown") node = tree.widestCallee(node);
      else if (key === "ArrowLeft") node = sibling(-1);
      else if (key === "ArrowRight") node = sibling(1);
      else return false;
      this.select(node);
      if (key === "Enter") painter.raise(node);
    }
    return true;
  }
}
