// The viewer of a Scan: slices along three axes, drawn from the real values.
import { element, rounded } from "./dom.js";

const ARRAYS = { uint8: Uint8Array, int16: Int16Array, uint16: Uint16Array, float32: Float32Array };
const PRESETS = { "CT soft tissue": [40, 400], "CT lung": [-600, 1500], "CT bone": [400, 1800], "CT brain": [40, 80] };
const COLOURS = [[255, 60, 60], [60, 220, 60], [70, 130, 255], [255, 220, 0], [0, 230, 230], [255, 80, 255], [255, 150, 0]];
const MASK_OPACITY = 0.4;
const MOST_ZOOM = 16;
const HELP = "Wheel or ↑ ↓: slices · click: place · right drag: window · Ctrl+wheel: zoom · Shift+drag: pan · double click: enlarge";

const kept = { preset: "", hasMask: true }; // From sample to sample.
const clamp = (value, least, most) => Math.max(least, Math.min(value, most));

async function load({ file, shape, dtype, mask }) {
  const response = await fetch(`scans/${encodeURIComponent(file)}`);
  if (!response.ok) throw new Error(response.statusText);
  const buffer = await response.arrayBuffer();
  const voxels = shape[1] * shape[2] * shape[3];
  const labels = mask && new ARRAYS[mask](buffer, 0, voxels);
  const start = labels ? 4 * Math.ceil(labels.byteLength / 4) : 0;
  const channel = (_, at) => new ARRAYS[dtype](buffer, start + at * voxels * ARRAYS[dtype].BYTES_PER_ELEMENT, voxels);
  return { labels, channels: Array.from({ length: shape[0] }, channel) };
}

// The slice across one axis.
class Pane {
  #slice = document.createElement("canvas");
  #pan = [0, 0]; // Of the rows and columns, in the scan's own unit.

  constructor(view, axis) {
    Object.assign(this, { view, axis, across: [0, 1, 2].filter((each) => each !== axis) });
    const canvas = (this.canvas = element("canvas", { oncontextmenu: (event) => event.preventDefault() }));
    this.slider = element("input", { type: "range", max: view.size[axis] - 1, ariaLabel: `Slice on axis ${axis}` });
    this.slider.hidden = view.size[axis] < 2;
    this.slider.oninput = () => this.step(this.slider.valueAsNumber - view.place[axis]);
    this.node = element("div", { className: "pane", onpointerenter: () => (view.active = this) }, canvas, this.slider);
    canvas.ondblclick = () => view.enlarge(this);
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.#drag(event);
    };
    canvas.onpointermove = (event) => this.#drag(event);
    canvas.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    new ResizeObserver(() => this.draw()).observe(canvas);
  }

  step(by) {
    const { place, size } = this.view;
    place[this.axis] = clamp(place[this.axis] + by, 0, size[this.axis] - 1);
    this.view.draw();
  }

  // Zooming closes in on the place that is marked.
  recentre() {
    const { place, size, spacing, zoom } = this.view;
    this.#pan = this.across.map((axis) => (size[axis] / 2 - place[axis] - 0.5) * spacing[axis] * (1 - 1 / zoom));
  }

  #wheel(event) {
    if (event.ctrlKey) this.view.zoomTo(this.view.zoom * 1.2 ** -Math.sign(event.deltaY));
    else if (this.view.size[this.axis] > 1) this.step(Math.sign(event.deltaY));
    else return;
    event.preventDefault();
  }

  #drag(event) {
    const { view } = this;
    const { scale, corner } = this.#layout();
    const moved = [event.movementY, event.movementX];
    if (event.buttons & 2) {
      const [level, width] = view.window;
      view.setWindow(level + (moved[0] * width) / 300, width * 1.005 ** moved[1]);
    } else if (event.buttons & 4 || (event.buttons && event.shiftKey)) {
      this.#pan = this.#pan.map((each, at) => each + moved[at] / scale);
    } else if (event.buttons) {
      this.across.forEach((axis, at) => {
        const voxel = ([event.offsetY, event.offsetX][at] - corner[at]) / scale / view.spacing[axis];
        view.place[axis] = clamp(Math.floor(voxel), 0, view.size[axis] - 1);
      });
    }
    if (event.buttons) view.draw();
  }

  // Pairs are of rows and columns, in CSS pixels.
  #layout() {
    const room = [this.canvas.clientHeight, this.canvas.clientWidth];
    const lengths = this.across.map((axis) => this.view.size[axis] * this.view.spacing[axis]);
    const scale = this.view.zoom * Math.min(room[0] / lengths[0], room[1] / lengths[1]);
    const extent = lengths.map((each) => each * scale);
    return { room, scale, extent, corner: room.map((each, at) => (each - extent[at]) / 2 + this.#pan[at] * scale) };
  }

  #pixels() {
    const { size, strides, place, values, labels, window } = this.view;
    const [height, width] = this.across.map((axis) => size[axis]);
    const [down, right] = this.across.map((axis) => strides[axis]);
    const [black, gain] = [window[0] - window[1] / 2, 255 / window[1]];
    const image = new ImageData(width, height);
    const { data } = image;
    const mask = kept.hasMask && labels;
    for (let row = 0, at = 0; row < height; row++) {
      let voxel = place[this.axis] * strides[this.axis] + row * down;
      for (let column = 0; column < width; column++, voxel += right, at += 4) {
        const grey = clamp((values[voxel] - black) * gain || 0, 0, 255);
        const colour = mask && mask[voxel] && COLOURS[(mask[voxel] - 1) % COLOURS.length];
        for (let part = 0; part < 3; part++) data[at + part] = colour ? grey + (colour[part] - grey) * MASK_OPACITY : grey;
        data[at + 3] = 255;
      }
    }
    return image;
  }

  draw() {
    const { view, canvas } = this;
    const { room, scale, extent, corner } = this.#layout();
    if (!room[0] || !room[1]) return;
    const image = this.#pixels();
    Object.assign(this.#slice, { width: image.width, height: image.height }).getContext("2d").putImageData(image, 0, 0);
    Object.assign(canvas, { height: room[0] * devicePixelRatio, width: room[1] * devicePixelRatio });
    const pen = Object.assign(canvas.getContext("2d"), { imageSmoothingEnabled: false, font: "14px sans-serif" });
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.drawImage(this.#slice, corner[1], corner[0], extent[1], extent[0]);
    // The place is marked from afar, so that nothing hides what lies there.
    const [y, x] = this.across.map((axis, at) => corner[at] + (view.place[axis] + 0.5) * view.spacing[axis] * scale);
    Object.assign(pen, { fillStyle: "#8df", shadowColor: "black", shadowBlur: 3 });
    for (const far of [-30, 18]) {
      pen.fillRect(x + far, y, 12, 1);
      pen.fillRect(x, y + far, 1, 12);
    }
    if (view.size[this.axis] > 1) pen.fillText(`${view.place[this.axis] + 1} / ${view.size[this.axis]}`, 6, 18);
    if (view.sides) {
      const [[top, bottom], [left, right]] = this.across.map((axis) => view.sides[axis]);
      const marks = [[top, room[1] / 2, 18], [bottom, room[1] / 2, room[0] - 8], [left, 6, room[0] / 2], [right, room[1] - 16, room[0] / 2]];
      for (const mark of marks) pen.fillText(...mark);
    }
    this.slider.value = view.place[this.axis];
  }
}

class View {
  zoom = 1;
  #channel = 0;

  constructor(scan, { channels, labels }) {
    const size = scan.shape.slice(1);
    Object.assign(this, { size, channels, labels, spacing: scan.spacing, sides: scan.sides });
    this.strides = [size[1] * size[2], size[2], 1];
    this.place = size.map((each) => Math.floor(each / 2));
    this.automatic = scan.windows.map(([low, high]) => [(low + high) / 2, high - low]);
    this.windows = this.automatic.map((each) => PRESETS[kept.preset] ?? each);
    const flat = size.indexOf(1);
    this.panes = (flat < 0 ? [0, 1, 2] : [flat]).map((axis) => new Pane(this, axis));
    this.active = this.panes[0];
    this.active.node.classList.toggle("alone", flat >= 0);
    this.readout = element("span", { className: "readout" });
    const panes = element("div", { className: "panes" }, ...this.panes.map((pane) => pane.node));
    this.nodes = [element("div", { className: "tools" }, ...this.#tools(), this.readout), panes, element("small", {}, HELP)];
  }

  get values() {
    return this.channels[this.#channel];
  }

  // Its level and width.
  get window() {
    return this.windows[this.#channel];
  }

  setWindow(level, width) {
    if (!Number.isFinite(level) || !(width > 0)) return;
    this.windows[this.#channel] = [level, width];
    this.presets.selectedIndex = -1;
  }

  zoomTo(zoom) {
    this.zoom = clamp(zoom, 1, MOST_ZOOM);
    for (const pane of this.panes) pane.recentre();
    this.draw();
  }

  enlarge(chosen) {
    const isAlone = this.panes.length < 2 || !chosen.node.classList.contains("alone");
    chosen.node.classList.toggle("alone", isAlone);
    for (const pane of this.panes) pane.node.hidden = isAlone && pane !== chosen;
  }

  #tools() {
    const tool = (tag, properties, action, ...children) => {
      const made = element(tag, properties, ...children);
      made.oninput = () => {
        action(made);
        this.draw();
      };
      return made;
    };
    const named = (name, made) => element("label", {}, `${name} `, Object.assign(made, { name }));
    const retype = () => this.setWindow(...this.fields.map((field) => field.valueAsNumber));
    this.fields = [0, 1].map(() => tool("input", { type: "number", step: "any" }, retype));
    const preset = ({ value }) => {
      kept.preset = value;
      this.windows[this.#channel] = PRESETS[value] ?? this.automatic[this.#channel];
    };
    const presets = [new Option("Automatic", ""), ...Object.keys(PRESETS).map((name) => new Option(name))];
    this.presets = tool("select", {}, preset, ...presets);
    this.presets.value = kept.preset;
    this.zoomer = tool("input", { type: "range", max: Math.log2(MOST_ZOOM), step: "any" }, ({ value }) => this.zoomTo(2 ** value));
    const channels = this.channels.map((_, at) => new Option(`${at + 1} of ${this.channels.length}`));
    const channel = tool("select", {}, ({ selectedIndex }) => (this.#channel = selectedIndex), ...channels);
    const mask = tool("input", { type: "checkbox", checked: kept.hasMask }, ({ checked }) => (kept.hasMask = checked));
    return [
      channels.length > 1 && named("Channel", channel),
      named("Window", this.presets),
      named("Level", this.fields[0]),
      named("Width", this.fields[1]),
      named("Zoom", this.zoomer),
      this.labels && named("Mask", mask),
    ].filter(Boolean);
  }

  draw() {
    for (const pane of this.panes) pane.draw();
    this.fields.forEach((field, at) => field === document.activeElement || (field.value = rounded(this.window[at], 5)));
    this.zoomer.value = Math.log2(this.zoom);
    const voxel = this.place.reduce((sum, each, axis) => sum + each * this.strides[axis], 0);
    this.readout.textContent = `Value ${rounded(this.values[voxel], 6)}${this.labels ? `, mask ${this.labels[voxel]}` : ""}`;
  }
}

// It is busy until it shows the scan.
export function viewer(scan) {
  const node = element("div", { className: "scan", ariaBusy: true, step() {} }, "Loading the scan…");
  load(scan)
    .then((data) => {
      const view = new View(scan, data);
      Object.assign(node, { ariaBusy: false, step: (by) => view.active.step(by) }).replaceChildren(...view.nodes);
      view.draw();
    })
    .catch((error) => (node.textContent = `The scan cannot be loaded: ${error.message}.`));
  return node;
}
