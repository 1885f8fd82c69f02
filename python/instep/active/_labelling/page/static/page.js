// What keys, clicks and the passing of time do.
import { $, remember, remembered } from "./dom.js";
import { Sheet, isDone, person, request, wording } from "./sheet.js";
import { KEYS, TILES, draw, matches } from "./view.js";

const POLL_MS = 1000;
const IDLE_MS = 300_000; // After that, the sample in view is free for others.
const CHANGES_PER_REQUEST = 2000;

const state = {
  listing: { sheets: [], problems: [], job: "", curves: [] },
  sheet: null,
  place: -1, // Of the sample in view; -1 when none is open.
  chosen: null, // The classes that are ticked but not yet saved.
  isReplacing: false, // Somebody else's answer, on purpose.
  isAsking: false, // For the next sample, while the last is still in view.
  hidesGuess: Boolean(remembered("hides_guess")),
  isGrid: false,
  isCurve: false,
  page: 0,
  filter: "",
  undo: [],
  saved: "",
  error: "",
  offline: "",
};
const sheets = new Map();
let lastUse = Date.now();
let moves = 0;

const currentId = () => state.sheet.ids[state.place];
const isLabelling = () => state.sheet && !state.isGrid && !state.isCurve && state.place >= 0;
const isLocked = () => state.isAsking || (state.sheet.isTheirs(currentId()) && !state.isReplacing);
const isInUse = () => !document.hidden && Date.now() - lastUse < IDLE_MS;

// A claim that fails costs nothing but the sharing out.
function holdCurrent() {
  const id = isInUse() && !isDone(state.sheet.answer(currentId())) ? currentId() : null;
  return state.sheet.claim({ id }).then(() => draw(state), () => {});
}

function go(place, sheet = state.sheet) {
  moves++;
  if (state.sheet && sheet !== state.sheet) state.sheet.release();
  Object.assign(state, { sheet, place, chosen: null, isReplacing: false, isAsking: false, isGrid: false });
  state.isCurve &&= place < 0;
  sheet.unseen.delete(currentId());
  $("search").value = "";
  $("typed").value = place < 0 ? "" : (sheet.answer(currentId())?.text ?? "");
  draw(state);
  $("search").blur();
  if (!$("typed").hidden) $("typed").select();
  holdCurrent();
}

// To a sample that nobody else has. Until it is in view, no key counts.
async function askForNext(start, sheet = state.sheet) {
  const before = ++moves;
  state.isAsking = true;
  let place;
  try {
    const { id, stamp } = await sheet.claim({ start });
    if (stamp !== sheet.stamp) await sheet.load();
    place = sheet.ids.indexOf(id);
  } catch {
    place = sheet.nextOpen(start);
  }
  if (moves === before) go(place, sheet);
}

// A tab that is alone need not wait for the server.
function goOn(start) {
  return Object.keys(state.sheet.others).length ? askForNext(start) : go(state.sheet.nextOpen(start));
}

async function open(number) {
  const sheet = sheets.get(number) ?? new Sheet(number);
  sheets.set(number, sheet);
  await sheet.load();
  await askForNext(0, sheet);
}

// Shows the outcome. After a failure, the sample comes back as the sheet has it.
async function save(sheet, place, answer, replaces) {
  const id = sheet.ids[place];
  try {
    await sheet.save([[id, answer]], replaces);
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
  if (isLocked() || (!answer.skip && $("sample").querySelector("[aria-busy=true]"))) return;
  const before = sheet.answer(currentId());
  const step = { sheet, place, answer: isDone(before) ? before : null };
  state.error = "";
  state.undo.push(step);
  const saving = save(sheet, place, answer, state.isReplacing);
  goOn(place + 1);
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
  if (name === undefined || isLocked()) return;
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
  state.isCurve = false;
  const count = state.sheet.ids.length;
  if (state.isGrid) state.page += step;
  else go(state.place < 0 && step < 0 ? count - 1 : (state.place + step + count) % count);
  draw(state);
}

function toggleCurve() {
  draw(Object.assign(state, { isCurve: !state.isCurve && state.listing.curves.length > 0 }));
}

function toggleGuess() {
  state.hidesGuess = !state.hidesGuess;
  remember("hides_guess", state.hidesGuess ? "yes" : "");
  draw(state);
}

function replace() {
  state.sheet.unseen.delete(currentId());
  draw(Object.assign(state, { isReplacing: true }));
  if (!$("typed").hidden) $("typed").select();
}

const onward = () => askForNext(state.place + 1);
const inSample = (action, ...values) => () => [...$("sample").children].forEach((part) => part[action]?.(...values));

function askName() {
  $("given-name").value = person.name;
  $("welcome").showModal();
}

function toggleGrid() {
  if (state.isGrid) return go(state.place);
  moves++;
  Object.assign(state, { isGrid: true, isCurve: false, isAsking: false, filter: "", page: Math.floor(Math.max(state.place, 0) / TILES) });
  draw(state);
}

async function settle(choose) {
  const { sheet } = state;
  const answers = Object.keys(sheet.overwritten).map((id) => [Number(id), choose(sheet, id)]);
  for (const [id] of answers) sheet.unseen.delete(id);
  try {
    while (answers.length) await sheet.save(answers.splice(0, CHANGES_PER_REQUEST), true);
  } catch (error) {
    state.error = `Not saved: ${error.message}.`;
  }
  await askForNext(Math.max(state.place, 0), sheet);
}

function actionInField({ key, target }) {
  if (key === "Escape") return () => target.blur();
  if (target.closest("#sample")) return key === "Enter" && (() => target.blur());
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
  const always = { u: undo, g: toggleGrid, c: toggleCurve, arrowleft: () => move(-1), arrowright: () => move(1) };
  if (!isLabelling() || key.toLowerCase() in always) return always[key.toLowerCase()];
  if (KEYS.includes(key)) return () => pick(state.sheet.form.classes?.[KEYS.indexOf(key)]);
  const enter = !target.matches("button, summary") && confirm;
  const looking = { arrowup: inSample("step", -1), arrowdown: inSample("step", 1), escape: inSample("leave") };
  return { ...looking, s: skip, n: onward, h: toggleGuess, "/": () => $("search").focus(), enter }[key.toLowerCase()];
}

document.addEventListener("keydown", (event) => {
  const action = state.sheet && !$("welcome").open && actionFor(event);
  if (!action) return;
  event.preventDefault();
  // A key that is held down must not label samples that nobody has seen.
  if (!event.repeat || event.key.startsWith("Arrow")) action();
});

const clicks = {
  undo,
  skip,
  confirm,
  replace,
  onward,
  review: toggleGrid,
  learning: toggleCurve,
  hide: toggleGuess,
  name: askName,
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
// After the mouse has worked the viewer, the keys label again.
$("sample").addEventListener("click", ({ detail, target }) => detail && target.closest("button, [type=range], [type=checkbox]")?.blur());
$("sample").addEventListener("change", ({ target }) => target.matches("select") && target.blur());
$("welcome").addEventListener("close", () => {
  person.name = $("given-name").value.trim() || person.name;
  if (!person.name) return askName();
  remember("name", person.name);
  document.activeElement.blur();
  draw(state);
});
for (const kind of ["keydown", "pointermove", "wheel"]) document.addEventListener(kind, () => (lastUse = Date.now()), { passive: true });
window.addEventListener("pagehide", () => state.sheet?.release());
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
  if (!person.name || state.isAsking) return;
  if (listed && (state.isGrid || state.isCurve || state.place >= 0 || state.sheet.isSaving)) return holdCurrent();
  const next = all.findLast((each) => each.done < each.total) ?? listed ?? all.at(-1);
  if (next && (next !== listed || state.sheet.nextOpen(0) >= 0) && (isInUse() || next !== listed)) await open(next.number);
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

if (person.name) poll();
else {
  askName();
  $("welcome").addEventListener("close", poll, { once: true });
}
