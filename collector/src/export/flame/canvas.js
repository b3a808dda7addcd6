// Paints the rows that are in sight, so that the cost follows the window's size and not the graph's.

const ROW = 19;
const FONT = "12px ui-monospace, Menlo, 'DejaVu Sans Mono', monospace";
const INK = "#1c2024";
const MATCH = "#e879f9";

// Text is only ever appended as text. The namespace is needed inside an SVG document.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElementNS("http://www.w3.org/1999/xhtml", tag), properties);
  made.append(...children);
  return made;
}

class Painter {
  // `view` gives the data, the tree, the focus, the selection and the matches.
  constructor(view) {
    this.view = view;
    this.boxes = [];
    this.canvas = element("canvas");
    this.sheet = element("div", {}, this.canvas);
    this.scroller = element("div", { className: "rows", tabIndex: 0, ariaLabel: "Flame graph" }, this.sheet);
  }

  // Calls `visit` for the nodes that cover a pixel, down to row `last`. Of very narrow ones, that is a fair sample.
  walk(last, visit) {
    const { tree, focus } = this.view;
    const width = this.sheet.clientWidth;
    const scale = width / (tree.total[focus] || 1);
    for (let node = tree.parent[focus]; node >= 0; node = tree.parent[node]) visit(node, 0, width);
    for (let node = focus; node < tree.end[focus]; ) {
      const start = tree.start[node] - tree.start[focus];
      const [left, right] = [Math.round(start * scale), Math.round((start + tree.total[node]) * scale)];
      if (left === right || tree.depth[node] > last) node = tree.end[node];
      else visit(node++, left, right);
    }
  }

  // Makes room for the deepest frame that can be seen.
  measure() {
    this.rows = 0;
    this.walk(Infinity, (node) => (this.rows = Math.max(this.rows, this.view.tree.depth[node] + 1)));
    this.sheet.style.height = `${Math.max(this.rows * ROW, this.scroller.clientHeight)}px`;
  }

  scrollTo(node) {
    const { scrollTop, clientHeight } = this.scroller;
    const y = this.view.tree.depth[node] * ROW;
    if (y < scrollTop || y + ROW > scrollTop + clientHeight) this.scroller.scrollTop = y - clientHeight / 2;
  }

  // Brings a node in the lower half near the top, so that its callees are in sight.
  raise(node) {
    const y = this.view.tree.depth[node] * ROW;
    if (y > this.scroller.scrollTop + this.scroller.clientHeight / 2) this.scroller.scrollTop = y - 4 * ROW;
  }

  paint() {
    const { data, tree, focus, selected, isMatch } = this.view;
    const [width, height, top] = [this.sheet.clientWidth, this.scroller.clientHeight, this.scroller.scrollTop];
    Object.assign(this.canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    Object.assign(this.canvas.style, { width: `${width}px`, height: `${height}px` });
    const pen = Object.assign(this.canvas.getContext("2d"), { font: FONT, lineWidth: 2, strokeStyle: INK });
    pen.scale(devicePixelRatio, devicePixelRatio);
    const cell = pen.measureText("m").width;
    this.first = Math.floor(top / ROW);
    this.last = Math.min(Math.floor((top + height) / ROW), this.rows - 1);
    this.boxes = [];
    this.walk(this.last, (node, left, right) => {
      if (tree.depth[node] < this.first || tree.depth[node] > this.last) return;
      const y = Math.round(tree.depth[node] * ROW - top);
      const matches = isMatch?.[tree.frame[node]];
      const isFaint = !matches && (isMatch || tree.depth[node] < tree.depth[focus]);
      const span = right - left > 3 ? right - left - 1 : right - left;
      this.boxes.push({ node, left, right, y });
      pen.globalAlpha = isFaint ? 0.4 : 1;
      pen.fillStyle = matches ? MATCH : data.palette[tree.colour[node]];
      pen.fillRect(left, y, span, ROW - 1);
      if (span - 6 < 3 * cell) return;
      pen.globalAlpha = isFaint ? 0.75 : 1;
      pen.fillStyle = INK;
      pen.fillText(fit(data.frames[tree.frame[node]][0], Math.floor((span - 6) / cell)), left + 3, y + 13, span - 6);
    });
    const box = this.boxes.find(({ node }) => node === selected);
    pen.globalAlpha = 1;
    if (box) pen.strokeRect(box.left + 1, box.y + 1, Math.max(box.right - box.left - 3, 1), ROW - 3);
  }

  // The node under the pointer, or -1.
  nodeAt({ clientX, clientY }) {
    const origin = this.canvas.getBoundingClientRect();
    const [x, y] = [clientX - origin.left, clientY - origin.top];
    return this.boxes.find((box) => box.left <= x && x < box.right && box.y <= y && y < box.y + ROW)?.node ?? -1;
  }
}

function fit(forms, cells) {
  return forms.find((form) => form.length <= cells) ?? `${(forms.at(-1) ?? "").slice(0, cells - 1)}…`;
}
