"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

// Plotly reads tags in its labels.
const plain = (text) => text.replace(/[&<>%]/g, (char) => `&#${char.charCodeAt(0)};`);

function floats(base64) {
  const bytes = Uint8Array.from(atob(base64), (char) => char.charCodeAt(0));
  return Array.from(new Float32Array(bytes.buffer));
}

function traces(line, curve, isShare) {
  const [x, mean, deviation] = curve.map(floats);
  const known = x.map((_, i) => i).filter((i) => Number.isFinite(mean[i] + deviation[i]));
  const bounded = (y) => (isShare ? Math.min(100, Math.max(0, y)) : y);
  const edge = (sign) => ({
    x: known.map((i) => x[i]),
    y: known.map((i) => bounded(mean[i] + sign * deviation[i])),
    mode: "lines",
    line: { width: 0 },
    hoverinfo: "skip",
  });
  const style = { color: line.colour, dash: { dashed: "dash", dotted: "dot" }[line.dash] ?? line.dash, width: 1.5 };
  return [
    edge(-1),
    { ...edge(1), fill: "tonexty", fillcolor: `${line.colour}30` },
    { x, y: mean, mode: "lines", line: style, name: plain(line.label), hoverlabel: { namelength: -1 } },
  ];
}

function draw() {
  const view = data.views[byId("view").selectedIndex];
  const drawn = data.lines.flatMap((line, i) =>
    boxes[i].checked && view.curves[i] ? traces(line, view.curves[i], view.name.endsWith("%")) : [],
  );
  const height = data.switches.length > 40 ? 0.03 : 1;
  const path = data.switches.map((x) => `M${x},0L${x},${height}`).join("");
  const marks = { type: "path", path, yref: "paper", layer: "below", line: { color: "#aaa", width: 1 } };
  const layout = {
    margin: { t: 25, r: 10, b: 45 },
    showlegend: false,
    xaxis: { title: { text: data.time }, showgrid: false, zeroline: false, uirevision: "kept" },
    yaxis: { title: { text: plain(view.name) }, zeroline: false, uirevision: view.name },
    shapes: path ? [marks] : [],
  };
  Plotly.react("chart", drawn, layout, { displaylogo: false, responsive: true, showSendToCloud: false });
}

const boxes = data.lines.map((line) => {
  const label = byId("lines").appendChild(document.createElement("label"));
  const box = Object.assign(document.createElement("input"), { type: "checkbox", checked: true });
  const stroke = line.dash === "dashdot" ? "dotted" : line.dash;
  label.style.borderBottom = `3px ${stroke} ${line.colour}`;
  label.append(box, ` ${line.label}`);
  box.addEventListener("change", draw);
  return box;
});
data.views.forEach((view) => byId("view").add(new Option(view.name)));
byId("view").addEventListener("change", draw);
draw();
