// Submits a prompt to an agent and follows the task's events, using only the contract in subjects/.
// usage: node submit.js AGENT PROMPT [SESSION]
// Events go to stderr and the answer to stdout.

import { createHash, randomUUID } from "node:crypto";
import { jetstream, jetstreamManager } from "@nats-io/jetstream";
import { connect } from "@nats-io/transport-node";

const { NATS_URL = "nats://127.0.0.1:4222", PROTOLINK_NAMESPACE: namespace } = process.env;
const prefix = namespace ? `protolink.v1.ns.${namespace}` : "protolink.v1";
const stem = namespace ? `PROTOLINK_${namespace}` : "PROTOLINK";

const escaped = (text) => Buffer.from(text).toString("hex").toUpperCase().replace(/../g, "=$&");
const token = (text) => text.replace(/[^\w-]+/g, escaped);
const topic = (text) => (text === undefined ? "-" : createHash("sha256").update(text).digest("hex").slice(0, 20));

async function submit(nats, streams, agent, prompt, session) {
  const key = `$KV.${stem}_REGISTRY.cards.${token(agent)}`;
  const card = await streams.getMessage(`KV_${stem}_REGISTRY`, { last_by_subj: key });
  if (!card?.data.length) throw new Error(`No agent named ${agent} is registered.`);
  const id = randomUUID();
  const messages = [{ role: "user", parts: [{ type: "infer", content: prompt }] }];
  await jetstream(nats).publish(
    `${prefix}.tasks.${token(agent)}.submit.${topic(session)}.${token(id)}.root`,
    JSON.stringify({ task: { id, messages, context: { session_id: session } } }),
    { expect: { lastSubjectSequence: 0 } },
  );
  return id;
}

/** The messages that a stream holds on a subject, after a sequence. */
async function* stored(streams, stream, subject, after = 0) {
  for (let message; (message = await streams.getMessage(stream, { seq: after + 1, next_by_subj: subject })); ) {
    after = message.seq;
    yield message;
  }
}

/** A journal message's entry, or undefined for junk. */
async function entryOf(streams, message) {
  if (message.header.has("Nats-Stream")) return undefined;
  try {
    const body = message.json();
    if (!body?.$object) return body;
    const chunks = [];
    const subject = `$O.${stem}_OBJECTS.C.${body.$object}`;
    for await (const chunk of stored(streams, `OBJ_${stem}_OBJECTS`, subject)) chunks.push(chunk.data);
    return JSON.parse(Buffer.concat(chunks));
  } catch (error) {
    if (error instanceof SyntaxError) return undefined;
    throw error;
  }
}

/** Every event of a task's tree. Live messages can be lost, so they only trigger another read of the journal. */
async function* events(nats, streams, id) {
  let ring;
  const live = nats.subscribe(`${prefix}.events.*.${token(id)}.>`, { callback: () => ring?.() });
  try {
    for (let seq = 0; ; ) {
      const rung = new Promise((resolve) => {
        ring = resolve;
        setTimeout(resolve, 2000).unref();
      });
      for await (const message of stored(streams, `${stem}_JOURNAL`, `${prefix}.journal.${token(id)}.*.*`, seq)) {
        seq = message.seq;
        const entry = await entryOf(streams, message);
        if (entry?.format > 1) throw new Error(`The journal has format ${entry.format}, and this program reads 1.`);
        if (entry?.format === 1) yield* entry.events;
      }
      await rung;
    }
  } finally {
    live.unsubscribe();
  }
}

async function run(nats, agent, prompt, session) {
  const { streams } = await jetstreamManager(nats, { checkAPI: false });
  const id = await submit(nats, streams, agent, prompt, session);
  let answer;
  for await (const { task_id, agent_name, sequence, type, payload, final } of events(nats, streams, id)) {
    console.error(agent_name, sequence, type);
    if (task_id !== id) continue;
    if (type === "task.artifact" && (payload.artifact.kind ?? "result") === "result") {
      answer = payload.artifact.parts.at(-1)?.content;
    }
    if (final && payload.state === "completed") return answer;
    if (final) throw new Error(`The task is ${payload.state}: ${payload.failure.message}`);
  }
}

const [agent, prompt, session] = process.argv.slice(2);
let nats;
try {
  if (prompt === undefined) throw new Error("usage: node submit.js AGENT PROMPT [SESSION]");
  nats = await connect({ servers: NATS_URL.split(",") });
  const answer = await run(nats, agent, prompt, session);
  console.log(typeof answer === "string" ? answer : JSON.stringify(answer ?? null));
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  await nats?.close();
}
