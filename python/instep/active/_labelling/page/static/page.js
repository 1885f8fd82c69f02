// What keys, clicks and the passing of time do.
import { Sheet, isDone, request, wording } from "./sheet.js";
import { $, KEYS, TILES, draw, matches } from "./view.js";

const POLL_MS = 1000;
const CHANGES_PER_REQUEST = 50;

const state = {
  listing: { sheets: [], problems: [], job: "" },
  sheet: null,
  place: -1, // Of the sample in view; -1 when none is open.
  chosen: null, // The classes that are ticked but not yet saved.
  isGrid: false,
  page: 0,
  filter: "",
  undo: [],
  saved: "",
  error: "",
  offline: "",
};
const sheets = new Map();

const currentId = () => state.sheet.ids[state.place];
const isLabelling = () => state.sheet && !state.isGrid && state.place >= 0;

function go(place, sheet = state.sheet) {
  Object.assign(state, { sheet, place, chosen: null, isGrid: false });
  sheet.unseen.delete(currentId());
  $("search").value = "";
  $("typed").value = place < 0 ? "" : (sheet.answer(currentId())?.text ?? "");
  draw(state);
  $("search").blur();
  if (!$("typed").hidden) $("typed").select();
}

async function open(number) {
  const sheet = sheets.get(number) ?? new Sheet(number);
  sheets.set(number, sheet);
  await sheet.load();
  go(sheet.nextOpen(0), sheet);
}

// Shows the outcome. After a failure, the sample comes back as the sheet has it.
async function save(sheet, place, answer) {
  const id = sheet.ids[place];
  try {
    await sheet.save([[id, answer]]);
    state.saved = `Saved: id ${id}, ${wording(sheet.answers[id])}`;
    draw(state);
    return true;
  } catch (error) {
    Object.assign(state, { saved: "", error: `Not saved: id ${id}, ${wording(answer)}; ${error.message}.` });
    await sheet.load().catch(() => {});
    go(place, sheet);
    return false;
  }
}

async function give(answer) {
  const { sheet, place } = state;
  const before = sheet.answer(currentId());
  const step = { sheet, place, answer: isDone(before) ? before : null };
  state.error = "";
  state.undo.push(step);
  const saving = save(sheet, place, answer);
  go(sheet.nextOpen(place + 1));
  if (!(await saving)) state.undo = state.undo.filter((each) => each !== step);
}

async function undo() {
  const step = state.undo.pop();
  if (!step) return;
  state.error = "";
  const saving = save(step.sheet, step.place, step.answer);
  go(step.place, step.sheet);
  await saving;
}

function pick(name) {
  if (name === undefined) return;
  if (state.sheet.form.kind === "class") return give({ classes: [name] });
  const chosen = new Set(ticked());
  if (!chosen.delete(name)) chosen.add(name);
  state.chosen = state.sheet.form.classes.filter((each) => chosen.has(each));
  $("search").value = "";
  $("search").blur();
  draw(state);
}

const ticked = () => state.chosen ?? state.sheet.answer(currentId())?.classes ?? [];

function confirm() {
  const { kind, classes } = state.sheet.form;
  if (kind === "classes") give({ classes: ticked() });
  else if (!classes && $("typed").reportValidity() && $("typed").value.trim()) give({ text: $("typed").value });
}

function skip() {
  if (state.sheet.form.skip) give({ skip: true });
}

function move(step) {
  const count = state.sheet.ids.length;
  if (state.isGrid) state.page += step;
  else go(state.place < 0 && step < 0 ? count - 1 : (state.place + step + count) % count);
  draw(state);
}

function toggleGrid() {
  if (state.isGrid) return go(state.place);
  Object.assign(state, { isGrid: true, filter: "", page: Math.floor(Math.max(state.place, 0) / TILES) });
  draw(state);
}

async function settle(choose) {
  const { sheet } = state;
  const answers = Object.keys(sheet.overwritten).map((id) => [Number(id), choose(sheet, id)]);
  for (const [id] of answers) sheet.unseen.delete(id);
  try {
    while (answers.length) await sheet.save(answers.splice(0, CHANGES_PER_REQUEST));
  } catch (error) {
    state.error = `Not saved: ${error.message}.`;
  }
  go(sheet.nextOpen(Math.max(state.place, 0)), sheet);
}

function actionInField({ key, target }) {
  if (key === "Escape") return () => target.blur();
  if (key === "Enter" && target === $("typed")) return confirm;
  if (key === "Enter" && target.value.trim()) return () => pick(matches(state.sheet)[0]);
  // No number has these letters, so they keep their meaning.
  if (target.type === "number") return { s: skip, u: undo, g: toggleGrid }[key.toLowerCase()];
}

function actionFor(event) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey) return key === "z" && !(target.matches("input") && target.value) && undo;
  if (event.altKey || event.isComposing || target.matches("select")) return;
  if (target.matches("input") && isLabelling()) return actionInField(event);
  const always = { u: undo, g: toggleGrid, arrowleft: () => move(-1), arrowright: () => move(1) };
  if (!isLabelling() || key.toLowerCase() in always) return always[key.toLowerCase()];
  if (KEYS.includes(key)) return () => pick(state.sheet.form.classes?.[KEYS.indexOf(key)]);
  const enter = !target.matches("button, summary") && confirm;
  return { s: skip, "/": () => $("search").focus(), enter }[key.toLowerCase()];
}

document.addEventListener("keydown", (event) => {
  const action = state.sheet && actionFor(event);
  if (!action) return;
  event.preventDefault();
  // A key that is held down must not label samples that nobody has seen.
  if (!event.repeat || event.key.startsWith("Arrow")) action();
});

const clicks = {
  undo,
  skip,
  confirm,
  review: toggleGrid,
  back: () => move(-1),
  forward: () => move(1),
  earlier: () => move(-1),
  later: () => move(1),
  restore: () => settle((sheet, id) => sheet.overwritten[id]),
  keep: () => settle((sheet, id) => sheet.answers[id] ?? null),
  classes: (button) => pick(button.value),
  tiles: (button) => go(Number(button.value)),
};
for (const [id, action] of Object.entries(clicks)) {
  $(id).addEventListener("click", (event) => {
    const button = event.target.closest("button");
    if (event.detail) button?.blur(); // Or Enter would press it again.
    if (button) action(button);
  });
}
$("search").addEventListener("input", () => draw(state));
$("filter").addEventListener("change", ({ target }) => {
  target.blur();
  draw(Object.assign(state, { filter: target.value, page: 0 }));
});
$("sheets").addEventListener("change", async ({ target }) => {
  target.blur();
  await open(Number(target.value));
  if (state.place < 0) toggleGrid();
});
window.addEventListener("beforeunload", (event) => state.sheet?.isSaving && event.preventDefault());

async function refresh() {
  state.listing = await request("sheets");
  const all = state.listing.sheets;
  const listed = all.find((each) => each.number === state.sheet?.number);
  if (listed && listed.stamp !== state.sheet.stamp && !state.sheet.isSaving) await state.sheet.load();
  if (listed && (state.isGrid || state.place >= 0 || state.sheet.isSaving)) return;
  const next = all.findLast((each) => each.done < each.total) ?? listed ?? all.at(-1);
  if (next && (next !== listed || state.sheet.nextOpen(0) >= 0)) await open(next.number);
}

async function poll() {
  try {
    await refresh();
    state.offline = "";
  } catch (error) {
    state.offline = `Answers cannot be saved now: ${error.message}.`;
  }
  draw(state);
  setTimeout(poll, POLL_MS);
}

poll();
