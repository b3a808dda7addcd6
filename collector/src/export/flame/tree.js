// The tree of frames. A node is an index, and is followed by its descendants up to `end`.

const LONGEST_CYCLE = 8;

class Tree {
  constructor({ depth, frame, line, colour, own }) {
    Object.assign(this, { depth, frame, line, colour, own, size: depth.length });
    this.parent = new Int32Array(this.size).fill(-1);
    const path = [0];
    for (let node = 1; node < this.size; node++) {
      this.parent[node] = path[depth[node] - 1];
      path[depth[node]] = node;
    }
    this.end = new Int32Array(this.size).map((_, node) => node + 1);
    this.totals = own.map((values) => new Float64Array(values));
    for (let node = this.size - 1; node > 0; node--) {
      const parent = this.parent[node];
      this.end[parent] = Math.max(this.end[parent], this.end[node]);
      for (const total of this.totals) total[parent] += total[node];
    }
  }

  // Takes the widths from a column.
  layOut(column) {
    this.total = this.totals[column];
    this.start = new Float64Array(this.size);
    const next = new Float64Array(this.size);
    for (let node = 1; node < this.size; node++) {
      this.start[node] = next[node] = next[this.parent[node]];
      next[this.parent[node]] += this.total[node];
    }
  }

  holds(outer, inner) {
    return outer <= inner && inner < this.end[outer];
  }

  // Those that have a width.
  callees(node) {
    const found = [];
    for (let callee = node + 1; callee < this.end[node]; callee = this.end[callee]) {
      if (this.total[callee] > 0) found.push(callee);
    }
    return found;
  }

  // The node itself, if it has none.
  widestCallee(node) {
    const wider = (best, next) => (best === node || this.total[next] > this.total[best] ? next : best);
    return this.callees(node).reduce(wider, node);
  }

  // The matching nodes at or under `top` that no other match calls, so that recursion counts once.
  outermost(top, isMatch) {
    const found = [];
    for (let node = top; node < this.end[top]; ) {
      if (isMatch[this.frame[node]] && this.total[node] > 0) {
        found.push(node);
        node = this.end[node];
      } else node++;
    }
    return found;
  }

  // A tree in which a run of frames that repeats at once stands only once: a b a b c becomes a b c.
  // Every stack keeps its set of functions and its innermost one, so no function's share changes.
  folded() {
    const make = (node, parent) => ({ node, parent, line: this.line[node], own: this.own.map(() => 0), callees: null });
    const moved = [];
    for (let node = 0; node < this.size; node++) {
      const caller = moved[this.parent[node]];
      let target = caller ? this.repeated(caller, node) ?? caller.callees?.get(this.frame[node]) : make(0, null);
      if (!target) (caller.callees ??= new Map()).set(this.frame[node], (target = make(node, caller)));
      if (target.line !== this.line[node]) target.line = 0;
      this.own.forEach((values, column) => (target.own[column] += values[node]));
      moved.push(target);
    }
    const nodes = { depth: [], frame: [], line: [], colour: [], own: this.own.map(() => []) };
    for (const pending = [[moved[0], 0]]; pending.length > 0; ) {
      const [{ node, line, own, callees }, depth] = pending.pop();
      nodes.depth.push(depth);
      nodes.frame.push(this.frame[node]);
      nodes.line.push(line);
      nodes.colour.push(this.colour[node]);
      own.forEach((value, column) => nodes.own[column].push(value));
      for (const [, callee] of [...(callees ?? [])].sort((a, b) => b[0] - a[0])) pending.push([callee, depth + 1]);
    }
    return new Tree(nodes);
  }

  // The end of the first round, if `node` under the folded `caller` would complete a second.
  repeated(caller, node) {
    const { frame } = this;
    for (let end = caller, cycle = 1; end && cycle <= LONGEST_CYCLE; end = end.parent, cycle++) {
      if (frame[end.node] !== frame[node]) continue;
      let [second, first] = [caller, end.parent];
      while (second !== end && first && frame[second.node] === frame[first.node]) {
        [second, first] = [second.parent, first.parent];
      }
      if (second === end) return end;
    }
  }
}
