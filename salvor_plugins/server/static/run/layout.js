// Places a graph's nodes in rows from top to bottom, in time linear in its size.

export const NODE = { width: 212, height: 54 };
const GAP = { x: 28, y: 40 };
const MARGIN = 24;
const WAYPOINT_WIDTH = 16;
const MAX_WAYPOINTS = 5000; // Past this, long edges go straight, behind whatever is in the way.

/** Returns {nodes, edges, width, height}. Nodes that are only the body of another are left out. */
export function layOut(document) {
  const bodies = new Set(document.nodes.filter((n) => n.payload.body?.kind === "node").map((n) => n.payload.body.value));
  const byId = new Map();
  for (const { kind, payload } of document.nodes) {
    if (!bodies.has(payload.id)) byId.set(payload.id, { kind, spec: payload, width: NODE.width, above: [], out: [], inbound: 0, row: 0 });
  }
  const edges = document.edges.map(({ from, to, label }) => ({ from: byId.get(from), to: byId.get(to), label, via: [] }));
  for (const edge of edges) {
    edge.from.out.push(edge);
    edge.to.inbound++;
  }
  const nodes = [...byId.values()].filter((node) => !node.inbound);
  for (const node of nodes) {
    for (const { to } of node.out) {
      to.row = Math.max(to.row, node.row + 1);
      if (!--to.inbound) nodes.push(to);
    }
  }
  const rows = [];
  for (const node of nodes) (rows[node.row] ??= []).push(node);
  reserveWaypoints(edges, rows);
  rows.forEach(placeRow);

  const all = rows.flat();
  const left = all.reduce((least, box) => Math.min(least, box.x - box.width / 2), Infinity);
  for (const box of all) box.x += MARGIN - left;
  return {
    nodes: all.filter((box) => box.spec),
    edges,
    width: all.reduce((most, box) => Math.max(most, box.x + box.width / 2), 0) + MARGIN,
    height: rows.length * (NODE.height + GAP.y) - GAP.y + 2 * MARGIN,
  };
}

/** An edge that skips rows keeps a narrow place in each, so that it passes between nodes. */
function reserveWaypoints(edges, rows) {
  let left = MAX_WAYPOINTS;
  for (const edge of edges) {
    let previous = edge.from;
    for (let row = edge.from.row + 1; row < edge.to.row && left-- > 0; row++) {
      previous = { width: WAYPOINT_WIDTH, above: [previous] };
      rows[row].push(previous);
      edge.via.push(previous);
    }
    edge.to.above.push(previous);
  }
}

/** Each box wants to be under what leads to it. Boxes that would overlap share the shift. */
function placeRow(row, index) {
  for (const box of row) {
    box.wish = box.above.reduce((sum, above) => sum + above.x, 0) / (box.above.length || 1);
    box.y = MARGIN + index * (NODE.height + GAP.y);
  }
  row.sort((a, b) => a.wish - b.wish);
  const groups = [];
  let offset = 0;
  for (const box of row) {
    box.offset = offset + box.width / 2;
    offset += box.width + GAP.x;
    let group = { size: 1, shift: box.wish - box.offset };
    while (groups.length && groups.at(-1).shift > group.shift) {
      const other = groups.pop();
      const size = other.size + group.size;
      group = { size, shift: (other.shift * other.size + group.shift * group.size) / size };
    }
    groups.push(group);
  }
  let next = 0;
  for (const { size, shift } of groups) {
    for (const box of row.slice(next, (next += size))) box.x = box.offset + shift;
  }
}

/** The edge as an SVG path, and the point for its label. */
export function pathOf(edge) {
  let [x, y] = [edge.from.x, edge.from.y + NODE.height];
  const first = edge.via[0] ?? edge.to;
  const label = { x: (x + first.x) / 2, y: (y + first.y) / 2 };
  let d = `M${x} ${y}`;
  for (const box of [...edge.via, edge.to]) {
    const end = box === edge.to ? box.y - 6 : box.y;
    const middle = (y + end) / 2;
    d += `C${x} ${middle} ${box.x} ${middle} ${box.x} ${end}`;
    [x, y] = [box.x, box.y + NODE.height];
    d += box === edge.to ? "m-3.5 0h7l-3.5 5z" : `V${y}`;
  }
  return { d, label };
}
