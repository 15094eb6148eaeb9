"""Prints one user's permissions for a NATS configuration, filled in from `permissions.json`."""

import argparse
import json
import re
from hashlib import sha256
from pathlib import Path

ROLES = json.loads(Path(__file__).with_suffix(".json").read_text())
LANES = ("signals", "high", "normal", "low")


def permissions(user, roles, agents=(), namespace=None, domain=None):
    """With no `agents`, a caller's rights are for every agent. The user's inbox prefix is `_INBOX.<user>`."""
    for name in user, namespace or "-", domain or "-":
        if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
            raise ValueError(f"A user, a namespace or a domain is named with letters, digits, _ and -, not {name!r}.")
    sets = [each for role in roles for each in _with_bases(role)]
    if ROLES["worker"] in sets and not agents:
        raise ValueError("Name the agents that the worker serves.")
    fillings = [_filling(name, lane) for name in agents for lane in LANES] or [
        {"agent": "*", "signals": "*", "lane": "*"}
    ]

    def allowed(verb):
        subjects = [subject for each in sets for subject in each.get(verb, [])]
        if namespace:
            subjects = [re.sub(r"protolink\.v1\.", rf"\g<0>ns.{namespace}.", each) for each in subjects]
            subjects = [each.replace("PROTOLINK_", f"PROTOLINK_{namespace}_") for each in subjects]
        if domain:  # a server maps its own domain's subjects to the plain ones before it checks them
            subjects += [re.sub(r"^\$JS\.API\.|^(?=\$KV\.)", f"$JS.{domain}.API.", each) for each in subjects]
        return list(dict.fromkeys(each.format(user=user, **filling) for each in subjects for filling in fillings))

    return {verb: {"allow": allowed(verb)} for verb in ("publish", "subscribe")}


def _with_bases(role):
    return [*_with_bases(ROLES[role].get("extends")), ROLES[role]] if role else []


def _filling(agent, lane):
    token, consumer = _token(agent), _consumer(agent)
    names = {"agent": token, "signals": f"{token}~signals", "consumer": consumer}
    return names | {"lane": f"{token}~{lane}", "lane_consumer": f"{consumer}-{lane}"}


def _token(name):
    return re.sub(rb"[^\w-]", lambda byte: b"=%02X" % byte[0][0], name.encode()).decode()


def _consumer(agent):
    return f"{_token(agent)[:40]}-{sha256(agent.encode()).hexdigest()[:20]}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("user")
    parser.add_argument("roles", nargs="+", choices=ROLES)
    parser.add_argument("--agent", dest="agents", action="append", default=[], help="may be given several times")
    parser.add_argument("--namespace")
    parser.add_argument("--domain")
    try:
        print("permissions:", json.dumps(permissions(**vars(parser.parse_args())), indent=2))
    except ValueError as error:
        parser.error(str(error))
