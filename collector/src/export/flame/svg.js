// Replaces the picture with the whole graph. Inside another page, the picture stays.

const svg = document.documentElement;
if (svg.localName === "svg") {
  const data = JSON.parse(Array.from(svg.querySelectorAll("metadata"), (chunk) => chunk.textContent).join(""));
  const [frame, root] = [document.createElementNS(svg.namespaceURI, "foreignObject"), element("div")];
  frame.append(root);
  svg.querySelector("title").textContent = `Flame graph · ${data.heading}`;
  svg.replaceChildren(svg.querySelector("title"), svg.querySelector("style"), frame);
  svg.removeAttribute("viewBox");
  for (const each of [svg, frame]) for (const side of ["width", "height"]) each.setAttribute(side, "100%");
  new FlameGraph(root).show(data);
}
