// The wire types, as far as the views read them. Fields at their defaults are left out.

// biome-ignore lint/suspicious/noExplicitAny: its shape depends on the `type` beside it
type Json = any;

export interface Part {
  type: string;
  content?: Json;
  media_type?: string;
  filename?: string;
}
export interface Artifact {
  id?: string;
  parts: Part[];
  kind?: string;
  name?: string;
}
export interface Failure {
  code: string;
  message: string;
  traceback?: string;
  attributes?: { retryable?: boolean };
}
export interface Request {
  kind: "approval" | "question" | "outcome";
  id: string;
  task_id: string;
  agent: string;
  created_at: string;
  expires_at?: string;
  tenant?: string;
  prompt?: string;
  reason?: string;
  group?: string;
  escalations?: { group: string; at: string }[];
  input_schema?: Json;
  output_schema?: Json;
  idempotency_key?: string;
  action?: { kind: string; name: string; payload: Json; capabilities?: string[]; artifacts?: Artifact[] };
}
export interface Task {
  id: string;
  agent: string;
  state?: string;
  created_at: string;
  updated_at?: string;
  messages?: { parts: Part[] }[];
  artifacts?: Artifact[];
  context?: {
    session_id?: string;
    tenant?: string;
    priority?: string;
    ancestors?: string[];
    metadata?: { door?: string; a2a_caller?: string };
    budget?: Budget;
    limits?: { task_id: string; budget?: Budget }[];
  };
  status_message?: string;
  failure?: Failure;
  requests?: Request[];
  down?: string[];
  behind?: { id: string; needs_person: boolean };
}
export interface Decision {
  verdict: string;
  value?: unknown;
  reason?: string;
  decided_by?: string;
  decided_at?: string;
}
export interface Remembered {
  id: string;
  created_at: string | null;
  prompt: string;
  said: string[];
}
export type Markup =
  | string
  | { tag: string; children: Markup[]; href?: string; title?: string; value?: string; align?: string; info?: string };
export type Budget = Record<string, number>;
export interface Summary {
  id: string;
  agent: string;
  state: string;
  title: string;
  created_at: string;
  updated_at: string | null;
  waiting?: "held" | "delayed";
  due?: string;
  context?: Task["context"];
}
export interface Batch {
  name: string;
  number: number;
  /** Another has begun at its path. */
  isOver?: boolean;
  done: number;
  failed: number;
  total: number;
}
export interface RunEvent {
  type: string;
  task_id: string;
  agent_name: string;
  sequence: number;
  timestamp: string;
  payload: Json;
  step?: string;
  final?: boolean;
  cursor?: string;
}
export interface Card {
  name: string;
  description?: string;
  role?: string;
  version?: string;
  tags?: string[];
  skills?: { id: string; description?: string; input_schema?: unknown }[];
  capabilities?: Record<string, unknown>;
  advertised?: boolean;
  expose_chat?: boolean;
  replicas?: string[];
  outdated_replicas?: string[];
}
export interface Schedule {
  name: string;
  cron: string;
  tz: string;
  next_run: string | null;
  last_run: string | null;
  last_task_id: string | null;
  last_state: string | null;
  last_skipped: string | null;
  problem: string | null;
}
export interface Registered {
  card: Card;
  queue_depth: number;
  schedules: Schedule[];
}
export interface Figures {
  count: number;
  failures: number;
  input_tokens: number;
  output_tokens: number;
  cost: Record<string, number>;
  p50: number | null;
  p95: number | null;
}
export interface Report {
  start: number;
  end: number;
  bucket_seconds: number;
  oldest: number | null;
  complete: boolean;
  tasks_read: number;
  rows: (Figures & { name: string })[];
  total: Figures;
  buckets: Figures[];
  series: { name: string | null; buckets: Figures[] }[];
}
