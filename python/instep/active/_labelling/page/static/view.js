// Draws the state.
import { chart } from "./curve.js";
import { $, element, rounded } from "./dom.js";
import { preview, sample } from "./parts.js";
import { isDone, person, wording } from "./sheet.js";

export const KEYS = "1234567890";
export const TILES = 48;
const MOST_BUTTONS = 200;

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

// Without letter case, accents, and what joins words.
const plain = (text) => text.normalize("NFKD").toLowerCase().replace(/[\u0300-\u036f]/g, "").replace(/[\s_\-/]+/g, " ").trim();

// The classes that have every word of the search, the closest first.
export function matches(sheet) {
  const [typed, names] = [$("search").value.trim(), sheet.form.classes ?? []];
  if (!typed) return names;
  const sought = plain(typed);
  const words = sought ? sought.split(" ") : [typed];
  const rank = (name) => {
    const own = plain(name);
    if (!words.every((word) => (sought ? own : name).includes(word))) return -1;
    const starts = words.every((word) => ` ${own}`.includes(` ${word}`));
    return [name === typed, name.toLowerCase() === typed.toLowerCase(), own === sought, own.startsWith(sought), starts, true].indexOf(true);
  };
  const ranked = names.map((name) => [rank(name), name]).filter(([each]) => each >= 0);
  return ranked.sort(([one], [other]) => one - other).map(([, name]) => name);
}

function guessText(guess) {
  if (!guess) return "";
  const { label, confidence } = guess;
  const text = typeof label === "number" ? rounded(label) : wording({ classes: [label].flat() });
  return `Model's guess: ${text}${confidence ? ` (${Math.round(100 * confidence)}%)` : ""}`;
}

function classButtons({ names, chosen, hasKeys, disabled }) {
  const buttons = names.slice(0, MOST_BUTTONS).map((name, at) => {
    const key = hasKeys && at < KEYS.length ? [element("kbd", {}, KEYS[at])] : [];
    return element("button", { value: name, disabled, ariaPressed: chosen.includes(name) }, ...key, name);
  });
  const more = names.length - buttons.length;
  const note = more ? `${more} more; search for them` : names.length ? "" : "No class has that name";
  return [...buttons, element("small", {}, note)];
}

function drawSingle({ sheet, place, chosen, isReplacing, hidesGuess }) {
  const id = sheet.ids[place];
  const { kind, classes, skip } = sheet.form;
  fill("sample", [id, parts(sheet, id)], ([, shown]) => sample(shown));
  const next = sheet.nextOpen(place + 1);
  if (next >= 0) parts(sheet, sheet.ids[next]).forEach(preview); // Has its images loaded by then.
  $("caption").textContent = `${place + 1} of ${sheet.ids.length} · id ${id} · ${wording(sheet.answer(id))}`;
  const guess = guessText(sheet.samples[id]?.guess);
  $("guess").textContent = hidesGuess && guess ? "The guess is hidden" : guess;
  Object.assign($("hide"), { hidden: !guess, textContent: hidesGuess ? "Show" : "Hide" });
  const disabled = sheet.isTheirs(id) && !isReplacing;
  const viewer = sheet.others[id];
  $("taken").hidden = !disabled && viewer === undefined;
  $("replace").hidden = !disabled;
  $("taken-text").textContent = disabled
    ? `${sheet.authors[id] ?? "Somebody else"} has answered: ${wording(sheet.answer(id))}`
    : `${viewer} has this sample in view too`;
  for (const each of ["search", "typed", "confirm", "skip"]) $(each).disabled = disabled;
  $("search").hidden = $("classes").hidden = !classes;
  $("typed").hidden = Boolean(classes);
  $("typed").type = kind === "number" ? "number" : "text";
  $("typed").placeholder = `Type a ${kind}`;
  $("confirm").hidden = kind === "class";
  $("skip").hidden = !skip;
  const marked = chosen ?? sheet.answer(id)?.classes ?? [];
  $("ticked").textContent = kind === "classes" ? wording({ classes: marked }) : "";
  fill("classes", { names: matches(sheet), chosen: marked, hasKeys: !$("search").value, disabled }, classButtons);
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
    return element("button", properties, preview(first), element("span", {}, label));
  }));
}

function drawHeader({ sheet, listing, saved, undo, isGrid, isCurve }) {
  const label = (each) => `Sheet ${each.number}${each.done < each.total ? ", open" : ""}${each.overwritten ? ", overwritten" : ""}`;
  options("sheets", listing.sheets.map((each) => [each.number, label(each)]), sheet?.number);
  for (const id of ["sheets", "bar", "review"]) $(id).hidden = !sheet;
  Object.assign($("bar"), { max: sheet?.ids.length ?? 1, value: sheet?.done ?? 0 });
  $("progress").textContent = sheet ? `${$("bar").value} of ${sheet.ids.length} done` : "";
  $("saved").textContent = sheet?.isSaving ? "Saving…" : saved;
  $("undo").disabled = !undo.length;
  $("review").ariaPressed = isGrid;
  Object.assign($("learning"), { ariaPressed: isCurve, hidden: !listing.curves.length });
  $("name").textContent = person.name;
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

function drawWaiting({ sheet, listing, isCurve }) {
  const names = [...new Set(Object.values(sheet?.others ?? {}))].join(", ");
  const next = "The next round, if there is one, appears here by itself.";
  let words = [`Sheet ${sheet?.number} is done`, next];
  if (isCurve) words = ["The learning curve", ""];
  else if (!sheet) words = ["No sheet yet", next];
  else if (sheet.isSaving) words = ["Saving…", ""];
  else if (sheet.nextOpen(0) >= 0) words = names ? [`The open samples are with ${names}`, next] : ["…", ""];
  [$("waiting-title").textContent, $("waiting-text").textContent] = words;
  fill("curves", listing.curves, (curves) => curves.map(chart));
}

export function draw(state) {
  const { sheet, place, isGrid, isCurve } = state;
  drawHeader(state);
  drawNotices(state);
  const view = !sheet || isCurve ? "waiting" : isGrid ? "grid" : place >= 0 ? "single" : "waiting";
  for (const id of ["grid", "single", "waiting"]) $(id).hidden = id !== view;
  ({ grid: drawGrid, single: drawSingle, waiting: drawWaiting })[view](state);
}
