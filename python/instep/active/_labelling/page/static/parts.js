// The texts, images and scans of a sample.
import { element } from "./dom.js";
import { viewer } from "./scan.js";

const SMALL_IMAGE = 128;

export function preview({ text, image }) {
  if (image === undefined) return element("div", { className: "text", dir: "auto" }, text);
  const made = element("img", { src: `images/${encodeURIComponent(image)}`, alt: "The sample" });
  made.onload = () => made.classList.toggle("small", made.naturalWidth <= SMALL_IMAGE);
  return made;
}

const whole = (part) => (part.scan ? viewer(part.scan) : preview(part));

function gallery(parts) {
  const thumbs = element("div", { className: "thumbs" });
  const large = element("div", { className: "large" });
  const caption = element("span", {});
  const button = (text, action) => element("button", { onclick: action }, text);
  let place = -1;
  const enlarge = (at) => {
    place = at;
    thumbs.hidden = at >= 0;
    large.hidden = bar.hidden = at < 0;
    large.replaceChildren(...(at < 0 ? [] : [whole(parts[at])]));
    caption.textContent = `Image ${at + 1} of ${parts.length}`;
  };
  const step = (by) => place >= 0 && enlarge(Math.max(0, Math.min(place + by, parts.length - 1)));
  const bar = element("nav", {}, button("↑", () => step(-1)), caption, button("↓", () => step(1)), button("All images", () => enlarge(-1)));
  thumbs.style.setProperty("--columns", Math.ceil(Math.sqrt(parts.length)));
  thumbs.append(...parts.map((part, at) => element("button", { onclick: () => enlarge(at), title: "Enlarge" }, preview(part), element("span", {}, at + 1))));
  large.addEventListener("wheel", (event) => event.defaultPrevented || step(Math.sign(event.deltaY)));
  enlarge(-1);
  // An enlarged volume takes the arrows for its slices.
  const scroll = (by) => (parts[place]?.scan?.shape[1] > 1 ? large.firstChild.step(by) : step(by));
  return element("div", { className: "gallery", step: scroll, leave: () => enlarge(-1) }, thumbs, large, bar);
}

// Several images share a grid, which stands where the first of them does.
export function sample(parts) {
  const images = parts.filter((part) => part.image !== undefined);
  const isGrid = images.length > 2 || (images.length > 1 && !images.some((part) => part.scan?.shape[1] > 1));
  if (!isGrid) return parts.map(whole);
  return parts.flatMap((part) => (part === images[0] ? [gallery(images)] : images.includes(part) ? [] : [whole(part)]));
}
