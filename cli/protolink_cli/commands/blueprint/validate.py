"""`protolink-bus blueprint validate`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from protolink_cli.options import add_json_option
from protolink_cli.running import Exit
from protolink_cli.terminal.output import note, print_json, print_text
from protolink_studio.blueprint import BlueprintError, Wiring, find_warnings, footprint, load_blueprint


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    add_json_option(parser)


def run(args: Namespace) -> int | None:
    try:
        blueprint = load_blueprint(args.file)
    except BlueprintError as error:
        if not args.json:
            raise
        print_json({"valid": False, "problems": [asdict(each) for each in error.problems]})
        return Exit.USAGE
    warnings, uses = find_warnings(Wiring(blueprint)), footprint(blueprint)
    if args.json:
        found = {"warnings": [asdict(each) for each in warnings], "uses": [asdict(each) for each in uses]}
        print_json({"valid": True, "problems": [], "blueprint": blueprint.to_json(), **found})
        return None
    for warning in warnings:
        note(("warning: ", "yellow"), str(warning))
    print_text(f"Valid: {len(blueprint.nodes)} nodes and {len(blueprint.edges)} edges.")
    for use in uses:
        print_text(f"{use.label} {use.how} {'$' * (use.resource == 'environment')}{use.name}")
    return None
