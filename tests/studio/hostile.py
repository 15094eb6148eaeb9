"""Random valid blueprints, with text in every field that would break out of a careless literal or name."""

from protolink_studio.blueprint.kinds.module import IMPLEMENTATIONS

PIECES = [
    *("'", '"', '"""', "'''", "\\", "\\N{", "\n", "\r", "\t", "\x0c", "\x1b", "\x7f", "\x85", "\u2028", "\u202e", " "),
    *(
        "{",
        "}",
        "{0}",
        "$build",
        "${imports}",
        "%s",
        "#",
        "# type: ignore",
        "# coding: rot13",
        "# noqa",
        "é",
        "字",
        "🙂",
    ),
    *('"); BREAK_OUT(); ("', "\nBREAK_OUT()\n", '"""\nBREAK_OUT()\n"""', "{BREAK_OUT()}", "long word " * 12, "x" * 130),
    *("class", "None", "agents", "flows", "build", "os", "sys", "str", "l", "calculator", "secret", "partial", "1"),
    *("agent_call", "agent_search", "search_a", "a", "after_a", "a_tool", "group", "__END__", "<lambda>", "*", ">"),
]
PROVIDERS = "mock mock mock openai anthropic gemini grok deepseek huggingface ollama lmstudio openai-compatible vllm"
VARIABLE = "HOSTILE_KEY"


def blueprint(random):
    def text():
        return "".join(random.choices(PIECES, k=random.choice([1, 1, 1, 2, 5])))

    def name():
        return found if (found := text()).strip() else "a"

    def texts():
        return [text() for _ in range(random.randrange(3))]

    def value(depth=2):
        simple = [text(), None, True, 7, -1.5e300]
        return random.choice([*simple, [value(depth - 1)], table(depth - 1)] if depth else simple)

    def table(depth=2):
        return {f"{key}k": value(depth) for key in texts()}

    def some(**fields):
        return {key: item for key, item in fields.items() if random.random() < 0.7}

    def agent():
        network = (
            {"transport": "http", "url": "http://127.0.0.1:0/'\"{x}", "a2a": True} if random.random() < 0.2 else {}
        )
        return network | some(
            name=name(),
            description=name(),
            system_prompt=text(),
            version=text(),
            tags=texts(),
            input_formats=texts(),
            output_formats=texts(),
            security_schemes=table(),
            interfaces=[{"url": "http://h/'\"", "protocolVersion": text()}],
            capabilities={"rag": True, "max_concurrency": 2},
            retrieval="always",
            skills="fixed",
            state=["conversation"],
            verbosity=random.randrange(3),
            register=random.random() < 0.5,
        )

    def llm():
        provider = random.choice([*PROVIDERS.split(), "llama.cpp-server"])
        replies = some(sequential_responses=[value() for _ in texts()], mock_responses=table(), metrics_profile=value())
        config = {"provider": provider, "model": name(), "advanced": replies}
        config |= some(default_response=text(), model_params=table(), temperature=0.5, max_parse_failures=0)
        if provider in ("lmstudio", "vllm"):
            config |= some(api_key_env=VARIABLE, base_url="http://127.0.0.1:1/'\"\\", headers={"X-'": '"\\'})
        return config

    def tool():
        if random.random() < 0.3:
            builtin = random.choice(["calculator", "current_datetime", "fetch_url", "web_search"])
            return {"implementation": "builtin", "builtin": builtin}
        schema = {"type": "object", "properties": {f"{key}k": {"description": text()} for key in texts()}}
        return some(
            name=name(),
            description=text(),
            response_template=text(),
            input_schema=schema,
            output_schema=schema,
            tags=texts(),
            capabilities=texts(),
            examples=[value()],
            args=table(),
        )

    def flow():
        flow_type = random.choice(["pipeline", "parallel", "router", "graph", "graph"])
        return {"flow_type": flow_type} | some(name=name(), routing_prompt=text(), entry_node=text())

    def module():
        module_type = random.choice(list(IMPLEMENTATIONS))
        keys = dict.fromkeys(["secret_env", "api_key_env", "public_key_env", "secret_key_env"], VARIABLE)
        config = {"module_type": module_type, "implementation": random.choice(IMPLEMENTATIONS[module_type]), **keys}
        return config | some(
            name=text(),
            path=text(),
            namespace=text()[:30],
            description=text(),
            sources=texts(),
            project_name=ascii(text()),
            issuer=text(),
            audience=text(),
            host="http://127.0.0.1:1/'\"",
            rules={key.replace("*", ""): "deny" for key in texts()},
        )

    configs = {"agent": agent, "llm": llm, "tool": tool, "flow": flow, "module": module, "registry": dict}
    kinds = random.choices(list(configs), [4, 2, 3, 2, 4, 1], k=random.randrange(16))
    nodes = [{"id": f"n{i}", "kind": kind, "label": text(), "config": configs[kind]()} for i, kind in enumerate(kinds)]
    edges = []
    for i, source in enumerate(kinds):
        for k, target in enumerate(kinds):
            joinable = (source == "agent" and i != k) or (source == target == "flow" and i < k)
            if joinable and random.random() < 0.5:
                condition = {"test": random.choice(["contains", "not_contains", "equals", "route"]), "value": name()}
                edges.append(
                    {"from": f"n{i}", "to": f"n{k}", **some(label=text(), relation=text(), condition=condition)}
                )
    return {"project": {"name": f"a{text()}", "description": text()}, "nodes": nodes, "edges": edges}
