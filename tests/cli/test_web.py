import json
import re
import socket
import sys
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.cli.shell import Shell
from tests.nats_server import free_port


def get(url):
    with build_opener(ProxyHandler({})).open(url) as reply:
        return reply.read().decode()


def bus_of(url):
    return json.loads(get(f"{url.rpartition('/')[0]}/api/mesh/status"))


def with_default_bus(folder, url):
    """The command with no bus named, and with another default, so that it leaves this machine's own server alone."""
    program = (
        "import sys; from protolink_bus import Settings; from protolink_cli.main import main;"
        f"Settings.url = {url!r}; init = Settings.__init__; init.__defaults__ = (Settings.url, *init.__defaults__[1:]);"
        "sys.exit(main())"
    )
    return Shell(folder, ("-c", program))


def test_the_studio_starts_a_private_bus_and_ends_it(tmp_path):
    with with_default_bus(tmp_path, f"nats://127.0.0.1:{free_port()}") as shell:
        studio = shell.start("studio", "--port", 0)
        url = studio.stdout.readline().strip()
        bus = bus_of(url)
        assert url.endswith("/studio") and bus["connected"]
        studio.terminate()
        assert studio.wait(30) == 0
        assert f"a private one runs at {bus['url']}" in studio.stderr.read()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(bus["url"].rpartition(":")[2])))


def test_the_studio_takes_the_default_bus_if_it_answers(tmp_path, server):
    with with_default_bus(tmp_path, server.url) as shell:
        assert bus_of(shell.start("studio", "--port", 0).stdout.readline().strip())["url"] == server.url


def test_a_named_bus_is_never_replaced(shell):
    named = f"nats://127.0.0.1:{free_port()}"
    bus = bus_of(shell.start("studio", "--port", 0, NATS_URL=named).stdout.readline().strip())
    assert (bus["url"], bus["connected"]) == (named, False)


def test_open_gives_the_browser_the_link(empty):
    browser = f"{sys.executable} -c 'import sys; print(sys.argv[1])' %s"
    dashboard = empty.start("dashboard", "--port", 0, "--open", "--json", BROWSER=browser)
    url = json.loads(dashboard.stdout.readline())["url"]
    assert dashboard.stdout.readline().strip() == url
    assert "cannot listen" in empty("dashboard", "--port", url.split(":")[2][:-1], status=2).stderr.lower()


def test_output_writes_one_file_with_the_mesh(office):
    office("dashboard", "--output", "mesh.html")
    boot = json.loads(re.search('id="boot">(.*?)</script>', (office.folder / "mesh.html").read_text())[1])
    assert [each["card"]["name"] for each in boot["snapshot"]["agents"]] == [a["name"] for a in office.json("agents")]


def test_wrong_files_are_named(empty):
    assert "missing.json" in empty("studio", "missing.json", "--port", 0, status=2).stderr
    assert "missing.db" in empty("dashboard", "--run-store", "missing.db", "--port", 0, status=1).stderr
    assert "nowhere" in empty("dashboard", "--output", "nowhere/mesh.html", status=1).stderr
