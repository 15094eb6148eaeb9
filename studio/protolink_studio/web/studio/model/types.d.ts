export type Kind = "agent" | "llm" | "tool" | "registry" | "flow" | "module";
// biome-ignore lint/suspicious/noExplicitAny: the shape of a config is known only to its schema
export type Values = Record<string, any>;
export type Point = { x: number; y: number };
export type Box = Point & { width: number; height: number };

/** The editor's documents hold only what was set. The server fills in defaults. */
export type BlueprintNode = Point & { id: string; kind: Kind; label: string; config: Values };
export type Edge = {
  id: string;
  from: string;
  to: string;
  relation?: string;
  label?: string;
  order?: number;
  condition?: Values;
};
export type Blueprint = { version: 1; project: Values; nodes: BlueprintNode[]; edges: Edge[] };
export type Selection = { type: "node" | "edge"; id: string } | null;
/** What was typed in a field, but cannot go into the blueprint. If it may hold a `secret`, no draft gets it. */
export type Unsaved = { owner: Selection; field: string; text: string; message: string; secret: boolean };

/** A JSON Schema as pydantic writes it, with the hints of `form` in fields.py. */
export type Schema = {
  type?: string;
  title?: string;
  description?: string;
  default?: Values[string];
  enum?: string[];
  minimum?: number;
  maximum?: number;
  items?: Schema;
  anyOf?: Schema[];
  properties?: Record<string, Schema>;
  $ref?: string;
  $defs?: Record<string, Schema>;
  "x-group"?: string;
  "x-widget"?: "text" | "json" | "hidden" | "member";
  "x-when"?: Record<string, string[]>;
  "x-derived"?: string;
  "x-choices"?: [string, Record<string, string[]>];
};

export type Catalog = {
  kinds: Record<Kind, { title: string; schema: Schema; initial: Values }>;
  project: Schema;
  edge: Schema;
  condition: Schema;
  pairs: [string, string][];
  limits: { nodes: number; edges: number; bytes: number; depth: number; id: string };
  secrets: {
    keys: string[];
    names: string;
    variable: string;
    shape: string;
    rules: { place: string; text: string; flags: string; what: string }[];
  };
  starter: Blueprint;
};

export type Problem = {
  message: string;
  path: string;
  node: string | null;
  edge: string | null;
  label: string | null;
  field: string;
};
export type Use = { resource: "file" | "host" | "environment"; name: string; how: string; label: string };
export type Report = {
  valid: boolean;
  problems: Problem[];
  warnings?: Problem[];
  digest?: string;
  uses?: Use[];
};
export type Generated = Report & { filename: string; source: string };
export type Status = {
  state: string;
  run_id: string | null;
  exit_code: number | null;
  logs: string[];
  cursor: number;
  project?: { name: string; digest: string; names: Record<string, string> } | null;
};
export type Activity = "working" | "waiting" | "completed" | "failed";
