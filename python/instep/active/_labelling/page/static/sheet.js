// One sheet as this tab knows it, and the calls to the server.

import { remembered } from "./dom.js";

export const person = { name: remembered("name") };
const TAB = crypto.randomUUID();

export async function request(path, body, keepalive = false) {
  const headers = { "Content-Type": "application/json" };
  const options = body ? { method: "POST", headers, body: JSON.stringify(body), keepalive } : {};
  const response = await fetch(body ? `${path}?by=${encodeURIComponent(person.name)}` : path, options).catch(() => {
    throw new Error("instep label does not answer");
  });
  const content = await response.json().catch(() => ({ error: response.statusText }));
  if (!response.ok) throw new Error(content.error);
  return content;
}

export const isDone = (answer) => Boolean(answer) && !("fault" in answer);

export function wording(answer) {
  if (!answer) return "no label";
  if (answer.skip) return "skipped";
  if (answer.classes) return answer.classes.join("; ") || "none of the classes";
  return answer.text ?? `not a label: ${answer.fault}`;
}

let queue = Promise.resolve();

// Loads and saves run one after another, so that none overtakes an earlier one.
function inTurn(work) {
  const result = queue.then(work);
  queue = result.catch(() => {});
  return result;
}

export class Sheet {
  answers = {}; // Those that are on disk.
  authors = {};
  others = {}; // Who else has which id in view.
  unseen = new Set(); // The ids that were changed elsewhere since they were last brought into view.
  #unsaved = new Map();

  constructor(number) {
    this.number = number;
  }

  get done() {
    return Object.values(this.answers).filter(isDone).length;
  }

  get isSaving() {
    return this.#unsaved.size > 0;
  }

  answer(id) {
    return this.#unsaved.has(id) ? this.#unsaved.get(id).answer : (this.answers[id] ?? null);
  }

  // Whether it has an answer that somebody else gave.
  isTheirs(id) {
    return !this.#unsaved.has(id) && isDone(this.answers[id]) && this.authors[id] !== person.name;
  }

  // Tells the others that this tab has `id` in view, or with `start` asks for an open sample.
  claim(wish) {
    return inTurn(async () => {
      const reply = await request(`sheets/${this.number}/claim`, { tab: TAB, ...wish });
      this.others = reply.others;
      return reply;
    });
  }

  release() {
    request(`sheets/${this.number}/claim`, { tab: TAB }, true).catch(() => {});
  }

  // The place of the first sample without an answer from `start` on, going round; or -1.
  nextOpen(start) {
    for (let step = 0; step < this.ids.length; step++) {
      const place = (start + step) % this.ids.length;
      if (!isDone(this.answer(this.ids[place]))) return place;
    }
    return -1;
  }

  load() {
    return inTurn(async () => {
      const before = this.answers;
      Object.assign(this, await request(`sheets/${this.number}?edition=${this.edition}`));
      const spelt = (answer) => JSON.stringify(answer ?? null);
      for (const id of this.ids) {
        if (spelt(before[id]) !== spelt(this.answers[id])) this.unseen.add(id);
      }
    });
  }

  // Resolves once the answers are on disk. They are refused if the sheet no longer has what the
  // person saw when giving them.
  async save(answers, replaces = false) {
    const stale = answers.find(([id]) => this.unseen.has(id));
    if (stale) throw new Error(`sample ${stale[0]} was changed elsewhere meanwhile`);
    const changes = answers.map(([id, answer]) => ({ id, answer, replaces, was: this.answer(id) }));
    for (const change of changes) {
      change.follows = this.#unsaved.get(change.id);
      this.#unsaved.set(change.id, change);
    }
    return inTurn(() => this.#send(changes));
  }

  async #send(changes) {
    try {
      const body = changes.map(({ id, answer, replaces, was, follows }) => {
        return { id, answer, replaces, was: follows?.saved ?? was }; // The server may respell a number.
      });
      const reply = await request(`sheets/${this.number}`, body);
      for (const change of changes) {
        if (JSON.stringify(this.answers[change.id]) !== JSON.stringify(reply.answers[change.id])) {
          this.authors[change.id] = person.name;
        }
        change.saved = this.answers[change.id] = reply.answers[change.id];
        delete this.overwritten[change.id];
      }
      if (reply.before === this.stamp && !this.problems.length) this.stamp = reply.stamp;
    } finally {
      for (const change of changes) {
        if (this.#unsaved.get(change.id) === change) this.#unsaved.delete(change.id);
      }
    }
  }
}
