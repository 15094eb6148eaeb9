from rich.console import Console

from protolink_cli.terminal.tree import TreeView
from tests.middleware.making import eventful


async def test_the_tree_view_tells_of_hooks_a_backup_and_attempts(mesh):
    await mesh.serve(eventful())
    console = Console(record=True, width=120)
    with TreeView(console) as view:
        for event in await mesh.events(await mesh.client.send_task("desk", "Go")):
            view.show(event)
    shown = console.export_text()
    assert "falls back to mock:small" in shown
    assert "attempt 1 of look failed: OSError: Busy." in shown
    assert "Redact changed look in after_tool" in shown
    assert "Guard stopped model in after_model" in shown
