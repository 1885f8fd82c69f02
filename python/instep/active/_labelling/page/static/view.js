// Draws the state. What comes from the folder is only ever set as text.
import { isDone, wording } from "./sheet.js";

export const KEYS = "1234567890";
export const TILES = 48;
const MOST_BUTTONS = 200;
const SMALL_IMAGE = 128;

export const $ = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Leaves what has not changed, and with it the focus, the scrolling and an open menu.
function fill(id, content, make) {
  const key = JSON.stringify(content);
  if ($(id).filledWith !== key) $(id).replaceChildren(...make(content));
  $(id).filledWith = key;
}

function options(id, pairs, value) {
  fill(id, pairs, () => pairs.map(([key, text]) => new Option(text, key)));
  $(id).value = value;
}

function notice(id, text) {
  $(id).hidden = !text;
  $(id).textContent = text;
}

function parts(sheet, id) {
  const shown = sheet.samples[id]?.shown ?? [];
  if (shown.length) return shown;
  return [{ text: sheet.details[id] || `Sample ${id}. To see it here, give CsvOracle show=.` }];
}

function part({ text, image }) {
  if (image === undefined) return element("div", { className: "text", dir: "auto" }, text);
  const made = element("img", { src: `images/${encodeURIComponent(image)}`, alt: "The sample" });
  made.onload = () => made.classList.toggle("small", made.naturalWidth <= SMALL_IMAGE);
  return made;
}

export function matches(sheet) {
  const sought = $("search").value.trim().toLowerCase();
  const found = (sheet.form.classes ?? []).filter((name) => name.toLowerCase().includes(sought));
  const rank = (name) => (name.toLowerCase() === sought ? 0 : name.toLowerCase().startsWith(sought) ? 1 : 2);
  return found.sort((one, other) => rank(one) - rank(other));
}

function guessText(guess) {
  if (!guess) return "";
  const { label, confidence } = guess;
  const text = typeof label === "number" ? Number(label.toPrecision(4)) : wording({ classes: [label].flat() });
  return `Model's guess: ${text}${confidence ? ` (${Math.round(100 * confidence)}%)` : ""}`;
}

function classButtons({ names, chosen, hasKeys }) {
  const buttons = names.slice(0, MOST_BUTTONS).map((name, at) => {
    const key = hasKeys && at < KEYS.length ? [element("kbd", {}, KEYS[at])] : [];
    return element("button", { value: name, ariaPressed: chosen.includes(name) }, ...key, name);
  });
  const more = names.length - buttons.length;
  const note = more ? `${more} more; search for them` : names.length ? "" : "No class has that name";
  return [...buttons, element("small", {}, note)];
}

function drawSingle({ sheet, place, chosen }) {
  const id = sheet.ids[place];
  const { kind, classes, skip } = sheet.form;
  fill("sample", parts(sheet, id), (shown) => shown.map(part));
  const next = sheet.nextOpen(place + 1);
  if (next >= 0) parts(sheet, sheet.ids[next]).forEach(part); // Has its images loaded by then.
  $("caption").textContent = `${place + 1} of ${sheet.ids.length} · id ${id} · ${wording(sheet.answer(id))}`;
  $("guess").textContent = guessText(sheet.samples[id]?.guess);
  $("search").hidden = $("classes").hidden = !classes;
  $("typed").hidden = Boolean(classes);
  $("typed").type = kind === "number" ? "number" : "text";
  $("typed").placeholder = `Type a ${kind}`;
  $("confirm").hidden = kind === "class";
  $("skip").hidden = !skip;
  const marked = chosen ?? sheet.answer(id)?.classes ?? [];
  $("ticked").textContent = kind === "classes" ? wording({ classes: marked }) : "";
  fill("classes", { names: matches(sheet), chosen: marked, hasKeys: !$("search").value }, classButtons);
}

function drawGrid(state) {
  const { sheet } = state;
  const labels = sheet.ids.map((id) => wording(sheet.answer(id)));
  const counts = new Map();
  for (const label of labels) counts.set(label, (counts.get(label) ?? 0) + 1);
  if (!counts.has(state.filter)) state.filter = "";
  const kinds = [...counts].sort().map(([label, count]) => [label, `${label} (${count})`]);
  options("filter", [["", "All samples"], ...kinds.slice(0, MOST_BUTTONS)], state.filter);
  const places = [...labels.keys()].filter((at) => !state.filter || labels[at] === state.filter);
  const pages = Math.ceil(places.length / TILES);
  state.page = Math.max(0, Math.min(state.page, pages - 1));
  $("page").textContent = `Page ${state.page + 1} of ${pages}`;
  const tiles = places.slice(state.page * TILES, (state.page + 1) * TILES).map((at) => {
    const id = sheet.ids[at];
    return [at, parts(sheet, id)[0], labels[at], isDone(sheet.answer(id))];
  });
  fill("tiles", tiles, () => tiles.map(([at, first, label, done]) => {
    const properties = { value: at, title: label, className: done ? "" : "open" };
    return element("button", properties, part(first), element("span", {}, label));
  }));
}

function drawHeader({ sheet, listing, saved, undo, isGrid }) {
  const label = (each) => `Sheet ${each.number}${each.done < each.total ? ", open" : ""}${each.overwritten ? ", overwritten" : ""}`;
  options("sheets", listing.sheets.map((each) => [each.number, label(each)]), sheet?.number);
  for (const id of ["sheets", "bar", "review"]) $(id).hidden = !sheet;
  Object.assign($("bar"), { max: sheet?.ids.length ?? 1, value: sheet?.done ?? 0 });
  $("progress").textContent = sheet ? `${$("bar").value} of ${sheet.ids.length} done` : "";
  $("saved").textContent = sheet?.isSaving ? "Saving…" : saved;
  $("undo").disabled = !undo.length;
  $("review").ariaPressed = isGrid;
}

function drawNotices({ sheet, listing, error, offline }) {
  notice("offline", offline);
  notice("error", error);
  const elsewhere = listing.sheets.filter((each) => each.overwritten && each.number !== sheet?.number);
  const others = elsewhere.map((each) => `Another program has changed answers of sheet ${each.number}.`);
  notice("problems", [...listing.problems, ...others, ...(sheet?.problems ?? [])].join("\n"));
  const lost = Object.entries(sheet?.overwritten ?? {});
  const examples = lost.slice(0, 3).map(([id, mine]) => `id ${id}: ${wording(mine)} → ${wording(sheet.answers[id])}`);
  $("overwritten").hidden = !lost.length;
  $("overwritten-text").textContent =
    `Another program has saved over ${lost.length} of the answers given here (${examples.join(", ")}).`;
  $("job").hidden = !listing.job.trim();
  $("job-text").textContent = listing.job;
  if (listing.job.includes("correct this")) $("job").open = true;
}

export function draw(state) {
  const { sheet, place, isGrid } = state;
  drawHeader(state);
  drawNotices(state);
  const view = sheet && isGrid ? "grid" : sheet && place >= 0 ? "single" : "waiting";
  for (const id of ["grid", "single", "waiting"]) $(id).hidden = id !== view;
  if (view === "grid") drawGrid(state);
  if (view === "single") drawSingle(state);
  $("waiting-title").textContent = !sheet ? "No sheet yet" : sheet.isSaving ? "Saving…" : `Sheet ${sheet.number} is done`;
}
