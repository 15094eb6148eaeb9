asyncapi: 3.0.0
info:
  title: protolink-bus
  version: "1"
  description: >-
    Every subject of a mesh. README.md explains tokens, topics, namespaces and the order in which to use them.
    `x-stream` names the JetStream stream that stores a channel; a channel without one is live only.
  license: { name: Apache-2.0 }
defaultContentType: application/json
servers:
  local: { host: "127.0.0.1:4222", protocol: nats }

channels:
  submit:
    address: protolink.v1.tasks.{lane}.submit.{topic}.{root}.{child}
    description: A new task. The topic is that of a root task's conversation, or `-`. Fence 0.
    x-stream: PROTOLINK_TASKS
    parameters:
      lane:
        description: >-
          The agent's token. After it comes `~high` or `~low` for those priorities, `~normal` for a tenant's other
          tasks, and `~signals` for any task that has a `due`.
        x-pattern: '[\w=-]+(~high|~normal|~low|~signals)?'
      topic: { $ref: "#/components/parameters/session" }
      root: { $ref: "#/components/parameters/root" }
      child: { $ref: "#/components/parameters/child" }
    messages: { body: { $ref: "#/components/messages/Submission" } }
  decisions:
    address: protolink.v1.tasks.{queue}.decisions.{topic}.{root}.{child}
    description: "`approve` or `deny`, for an approval. The topic is that of the request's id."
    x-stream: PROTOLINK_TASKS
    parameters: &signal
      queue: { $ref: "#/components/parameters/queue" }
      topic: { $ref: "#/components/parameters/topic" }
      root: { $ref: "#/components/parameters/root" }
      child: { $ref: "#/components/parameters/child" }
    messages: { body: { $ref: "#/components/messages/Answer" } }
  input:
    address: protolink.v1.tasks.{queue}.input.{topic}.{root}.{child}
    description: "`reply`, for a question. The topic is that of the request's id."
    x-stream: PROTOLINK_TASKS
    parameters: *signal
    messages: { body: { $ref: "#/components/messages/Answer" } }
  settlements:
    address: protolink.v1.tasks.{queue}.settlements.{topic}.{root}.{child}
    description: "`retry`, `result` or `fail`, for an unknown outcome. The topic is that of the request's id."
    x-stream: PROTOLINK_TASKS
    parameters: *signal
    messages: { body: { $ref: "#/components/messages/Answer" } }
  cancel:
    address: protolink.v1.tasks.{queue}.cancel.{topic}.{root}.{child}
    description: Cancels a task with its descendants. The topic is `-`.
    x-stream: PROTOLINK_TASKS
    parameters: *signal
    messages: { body: { $ref: "#/components/messages/Cancel" } }
  wake:
    address: protolink.v1.tasks.{queue}.wake.{topic}.{root}.{child}
    description: Has a parked task look again at a child, a timer, its turn or its place. Any topic will do.
    x-stream: PROTOLINK_TASKS
    parameters: *signal
    messages: { body: { $ref: "#/components/messages/Wake" } }

  journal:
    address: protolink.v1.journal.{root}.{child}.{agent}
    description: A task's events. Only the worker that owns the task appends, fenced by the entry before. An entry from the replica `~deleted` marks a deleted task.
    x-stream: PROTOLINK_JOURNAL
    parameters: &task
      agent: { $ref: "#/components/parameters/agent" }
      root: { $ref: "#/components/parameters/root" }
      child: { $ref: "#/components/parameters/child" }
    messages: { body: { $ref: "#/components/messages/JournalEntry" } }
  events:
    address: protolink.v1.events.{agent}.{root}.{child}.{type}
    description: A copy of each event once it is stored, and tokens. Any may be lost.
    parameters:
      agent: { $ref: "#/components/parameters/agent" }
      root: { $ref: "#/components/parameters/root" }
      child: { $ref: "#/components/parameters/child" }
      type: { description: "The event's type: two tokens or more.", x-pattern: '[a-z_]+(\.[a-z_]+)+' }
    messages: { body: { $ref: "#/components/messages/RunEvent" } }
  results:
    address: protolink.v1.results.{inbox}.{client}
    description: >-
      A short cut for whoever gave `{inbox}.{client}` as a submission's `caller`: the root's outcome or,
      without one, a hint to read the journal.
    parameters:
      inbox: { description: The token of the caller's inbox prefix. }
      client: { description: "Up to 64 letters, digits and `_`." }
    messages: { body: { $ref: "#/components/messages/Notice" } }
  replica:
    address: protolink.v1.replicas.{replica}
    description: A request from one worker to another. The reply is `1` if that one runs the task, else `0`.
    parameters: &replica
      replica: { description: A worker's id. }
    messages: { body: { $ref: "#/components/messages/Notice" } }

  binding:
    address: protolink.v1.ids.{root}
    description: Ties an id that a caller chose to its agent and content. Fence 0.
    x-stream: PROTOLINK_RECORDS
    parameters: &tree
      root: { $ref: "#/components/parameters/root" }
    messages: { body: { $ref: "#/components/messages/Binding" } }
  cancelRecord:
    address: protolink.v1.cancel.{root}.{child}
    description: A cancel that every worker and reader can see, kept as long as its tree.
    x-stream: PROTOLINK_RECORDS
    parameters: &place
      root: { $ref: "#/components/parameters/root" }
      child: { $ref: "#/components/parameters/child" }
    messages: { body: { $ref: "#/components/messages/Cancel" } }
  cancelBell:
    address: protolink.v1.stored.cancel.{root}.{child}
    description: Sent by the server for each cancel record.
    parameters: *place
    messages: { body: { $ref: "#/components/messages/Nothing" } }
  inbox:
    address: protolink.v1.inbox.{root}.{child}.{agent}
    description: Marks an unfinished task that has asked a person. The requests themselves are in its journal.
    x-stream: PROTOLINK_RECORDS
    parameters: *task
    messages: { body: { $ref: "#/components/messages/Mark" } }
  ledger:
    address: protolink.v1.ledger.{root}
    description: What a tree with a budget has spent, fenced by the charge before.
    x-stream: PROTOLINK_RECORDS
    parameters: *tree
    messages: { body: { $ref: "#/components/messages/Charge" } }
  turn:
    address: protolink.v1.turns.{agent}.{topic}.{seq}.{root}
    description: Marks an unfinished turn of a conversation. The topic is that of the conversation.
    x-stream: PROTOLINK_RECORDS
    parameters:
      agent: { $ref: "#/components/parameters/agent" }
      topic: { $ref: "#/components/parameters/session" }
      seq: { description: The sequence of its submission in the queue., x-pattern: '\d+' }
      root: { $ref: "#/components/parameters/root" }
    messages: { body: { $ref: "#/components/messages/TurnMark" } }
  steering:
    address: protolink.v1.turns.{agent}.steered.{root}.{topic}
    description: A task that may have taken the steering task `root`, as its journal will tell. The topic is that of its id.
    x-stream: PROTOLINK_RECORDS
    parameters:
      agent: { $ref: "#/components/parameters/agent" }
      root: { $ref: "#/components/parameters/root" }
      topic: { $ref: "#/components/parameters/topic" }
    messages: { body: { $ref: "#/components/messages/SteeringClaim" } }
  tickets:
    address: protolink.v1.turns.{agent}.line.tickets
    description: What the tasks of an agent with limits ask for, and when they leave. No fence.
    x-stream: PROTOLINK_RECORDS
    parameters:
      agent: { $ref: "#/components/parameters/agent" }
    messages: { body: { $ref: "#/components/messages/LineEntry" } }
  places:
    address: protolink.v1.turns.{agent}.line.places
    description: >-
      Which of them get a place, or a snapshot that replaces both subjects' messages up to its `up_to`.
      Fenced by the message before.
    x-stream: PROTOLINK_RECORDS
    parameters:
      agent: { $ref: "#/components/parameters/agent" }
    messages: { body: { $ref: "#/components/messages/LineEntry" } }

  card:
    address: $KV.PROTOLINK_REGISTRY.cards.{agent}
    description: An agent's card. An empty body removes it.
    x-stream: KV_PROTOLINK_REGISTRY
    parameters:
      agent: { $ref: "#/components/parameters/agent" }
    messages:
      body: { $ref: "#/components/messages/AgentCard" }
      removed: { $ref: "#/components/messages/Nothing" }
  heartbeat:
    address: $KV.PROTOLINK_REGISTRY.replicas.{replica}
    description: The worker is up for `lease` seconds more. An empty body says that it has left.
    x-stream: KV_PROTOLINK_REGISTRY
    parameters: *replica
    messages:
      body: { $ref: "#/components/messages/Heartbeat" }
      removed: { $ref: "#/components/messages/Nothing" }
  registryBell:
    address: protolink.v1.stored.registry.{kind}.{name}
    description: Sent by the server for each write of a card or a heartbeat.
    parameters:
      kind: { enum: [cards, replicas], x-pattern: cards|replicas }
      name: { description: The token of the agent or the worker. }
    messages: { body: { $ref: "#/components/messages/Nothing" } }
  schedule:
    address: $KV.PROTOLINK_REGISTRY.agents.{agent}.schedules.{schedule}
    description: How far a schedule has got. It counts only while the agent's card lists it.
    x-stream: KV_PROTOLINK_REGISTRY
    parameters: &schedule
      agent: { $ref: "#/components/parameters/agent" }
      schedule: { description: The token of the schedule's name. }
    messages: { body: { $ref: "#/components/messages/ScheduleRecord" } }
  scheduleBell:
    address: protolink.v1.stored.registry.agents.{agent}.schedules.{schedule}
    description: Sent by the server for each write of a schedule's record.
    parameters: *schedule
    messages: { body: { $ref: "#/components/messages/Nothing" } }

  cursor:
    address: $KV.PROTOLINK_STORAGE.cursors.{consumer}
    description: How far a named consumer has read. No tree expires before every cursor has passed it.
    x-stream: KV_PROTOLINK_STORAGE
    parameters:
      consumer: { description: The token of its name. }
    messages: { body: { $ref: "#/components/messages/Cursor" } }
  sharedValue:
    address: $KV.PROTOLINK_STORAGE.shared.{namespace}.{key}
    description: A key of `client.storage(namespace)`.
    x-stream: KV_PROTOLINK_STORAGE
    parameters:
      namespace: { description: The token of the store's namespace. }
      key: { $ref: "#/components/parameters/key" }
    messages: &value
      body: { $ref: "#/components/messages/Value" }
      removed: { $ref: "#/components/messages/Nothing" }
  agentValue:
    address: $KV.PROTOLINK_STORAGE.agents.{agent}.{key}
    description: An agent's conversations and lasting state. Only its workers need to know what the values hold.
    x-stream: KV_PROTOLINK_STORAGE
    parameters:
      agent: { $ref: "#/components/parameters/agent" }
      key: { $ref: "#/components/parameters/key" }
    messages: *value
  treeValue:
    address: $KV.PROTOLINK_STORAGE.trees.{root}.{child}.{agent}.{key}
    description: A task's state, which expires with its tree. The whole tree's has the child `all` and the agent `=`.
    x-stream: KV_PROTOLINK_STORAGE
    parameters:
      agent: { $ref: "#/components/parameters/agent" }
      root: { $ref: "#/components/parameters/root" }
      child: { $ref: "#/components/parameters/child" }
      key: { $ref: "#/components/parameters/key" }
    messages: *value
  conversations:
    address: protolink.v1.conversations.{agent}
    description: A request to one worker of an agent that keeps its conversations off the bus. The reply is a `Response`.
    parameters:
      agent: { $ref: "#/components/parameters/agent" }
    messages: { body: { $ref: "#/components/messages/Inquiry" } }

  chunk:
    address: $O.PROTOLINK_OBJECTS.C.{owner}.{id}
    description: A piece of a body that is too big for one message, in the Object Store's format.
    x-stream: OBJ_PROTOLINK_OBJECTS
    parameters:
      owner: { description: "The token of the root task with which it expires, or `=shared-` or `=agent-` and a token." }
      id: { description: "Any unique letters and digits. `{owner}.{id}` is both the object's name and its `nuid`." }
    messages: { body: { $ref: "#/components/messages/Bytes" } }
  object:
    address: $O.PROTOLINK_OBJECTS.M.{name}
    description: The Object Store's record of those chunks.
    x-stream: OBJ_PROTOLINK_OBJECTS
    parameters:
      name: { description: The object's name in URL-safe base64. }
    messages: { body: { $ref: "#/components/messages/ObjectInfo" } }

operations:
  submitTask: { action: send, channel: { $ref: "#/channels/submit" } }
  cancelTask: { action: send, channel: { $ref: "#/channels/cancel" } }
  decide: { action: send, channel: { $ref: "#/channels/decisions" } }
  reply: { action: send, channel: { $ref: "#/channels/input" } }
  settle: { action: send, channel: { $ref: "#/channels/settlements" } }
  readJournal: { action: receive, channel: { $ref: "#/channels/journal" } }
  watchEvents: { action: receive, channel: { $ref: "#/channels/events" } }
  awaitResult: { action: receive, channel: { $ref: "#/channels/results" } }
  readCard: { action: receive, channel: { $ref: "#/channels/card" } }

components:
  parameters:
    agent: { description: The token of the agent's name. }
    queue:
      description: The agent's token, with `~signals` after it if its card has the capability `signal_queue`.
      x-pattern: '[\w=-]+(~signals)?'
    root: { description: The token of the root task's id. }
    child: { description: "`root` for the root task, else the part of the task's id after `~`." }
    topic: { description: "20 hex digits, or `-`.", x-pattern: "[0-9a-f]{20}|-" }
    session:
      description: The topic of the `session_id`, with the tenant's mark and `-` before it if there is a tenant.
      x-pattern: "([0-9a-f]{16}-)?[0-9a-f]{20}|-"
    key:
      description: The key, cut at its first 8 slashes, with a token for each piece. An empty piece is `=`.
      x-pattern: '[\w=-]+(\.[\w=-]+){0,8}'
  messages:
    Submission: { payload: { $ref: "schemas/wire.json#/definitions/Submission" } }
    Answer: { payload: { $ref: "schemas/wire.json#/definitions/Answer" } }
    Cancel: { payload: { $ref: "schemas/wire.json#/definitions/Cancel" } }
    Wake: { payload: { $ref: "schemas/wire.json#/definitions/Wake" } }
    JournalEntry: { payload: { $ref: "schemas/wire.json#/definitions/JournalEntry" } }
    RunEvent: { payload: { $ref: "schemas/wire.json#/definitions/RunEvent" } }
    Notice: { payload: { $ref: "schemas/wire.json#/definitions/Notice" } }
    Binding: { payload: { $ref: "schemas/wire.json#/definitions/Binding" } }
    Charge: { payload: { $ref: "schemas/wire.json#/definitions/Charge" } }
    AgentCard: { payload: { $ref: "schemas/wire.json#/definitions/AgentCard" } }
    Heartbeat: { payload: { $ref: "schemas/wire.json#/definitions/Heartbeat" } }
    Inquiry:
      payload:
        oneOf: [{ $ref: "schemas/wire.json#/definitions/Inquiry" }, { $ref: "schemas/wire.json#/definitions/TenantInquiry" }]
    LineEntry: { payload: { $ref: "schemas/wire.json#/definitions/LineEntry" } }
    ScheduleRecord: { payload: { $ref: "schemas/wire.json#/definitions/ScheduleRecord" } }
    Cursor: { payload: { type: string, pattern: '^\d+\.\d+$' } }
    SteeringClaim: { payload: { $ref: "schemas/wire.json#/definitions/SteeringClaim" } }
    TurnMark: { payload: { type: object, properties: { steers: { type: boolean } }, additionalProperties: false } }
    Mark: { payload: { type: object, maxProperties: 0 } }
    ObjectInfo: { payload: { type: object, required: [name, bucket, nuid, size, chunks, digest] } }
    Value:
      description: >-
        A line of JSON, then the value's bytes. The line may have `expires`, in Unix seconds, and `object: true`
        if a `Reference` stands for the value.
      contentType: application/octet-stream
    Bytes: { contentType: application/octet-stream }
    Nothing: { description: An empty body., contentType: application/octet-stream, x-empty: true }
