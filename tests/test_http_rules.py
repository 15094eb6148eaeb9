import time
from email.utils import formatdate

import pytest

from protolink_bus.errors import UsageError
from protolink_bus.http_rules import proxy_for, retry_after

pytestmark = pytest.mark.usefixtures("no_proxy_variables")


@pytest.mark.parametrize(
    ("variables", "url", "proxy"),
    [
        ({"HTTP_PROXY": "http://p:1"}, "https://a.test", None),
        ({"https_proxy": "p:1 "}, "https://a.test", "http://p:1"),
        ({"ALL_PROXY": "https://p:1", "HTTP_PROXY": ""}, "http://a.test", "https://p:1"),
        ({"ALL_PROXY": "socks5://q", "HTTPS_PROXY": "http://p:1"}, "https://a.test", "http://p:1"),
        ({"ALL_PROXY": "p:1", "NO_PROXY": "b.test, .A.test"}, "http://me:pw@x.a.test:80/v1", None),
        ({"ALL_PROXY": "p:1", "NO_PROXY": "a.test"}, "http://data.test", "http://p:1"),
        ({"ALL_PROXY": "p:1", "NO_PROXY": "a.test:80"}, "http://a.test:80", None),
        ({"ALL_PROXY": "p:1", "NO_PROXY": "::1"}, "http://[::1]:4318", None),
        ({"ALL_PROXY": "socks5://q", "NO_PROXY": "*"}, "http://a.test", None),
    ],
)
def test_the_variables_choose_the_proxy(monkeypatch, variables, url, proxy):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert proxy_for(url) == proxy


@pytest.mark.parametrize("value", ["socks5://me:s3cret@p:1", "http://me:s3cret@p:port", "http://[s3cret"])
def test_a_proxy_that_cannot_be_used_is_named_without_its_password(monkeypatch, value):
    monkeypatch.setenv("ALL_PROXY", value)
    with pytest.raises(UsageError, match=r"a\.test, \$ALL_PROXY") as caught:
        proxy_for("https://a.test")
    assert "s3cret" not in str(caught.value)


def test_retry_after_is_seconds_or_a_date():
    assert [retry_after({"retry-after": each}) for each in ("7", "-1", formatdate(0))] == [7, 0, 0]
    assert 500 < retry_after({"retry-after": formatdate(time.time() + 600, usegmt=True)}) <= 600
    for junk in "", "soon", "nan", "1e999", "Sun, 06 Nov 99999999999 08:49:37 GMT":
        assert retry_after({"retry-after": junk}) is None


@pytest.mark.parametrize(
    ("host", "is_direct"), [("10.1.2.3:4318", True), ("[fd00::1]", True), ("11.0.0.1", False), ("a.test", False)]
)
def test_no_proxy_may_list_ranges(monkeypatch, host, is_direct):
    monkeypatch.setenv("http_proxy", "http://proxy.test:1")
    monkeypatch.setenv("no_proxy", "b.test, 10.0.0.0/8,fd00::/8")
    assert proxy_for(f"http://{host}/") == (None if is_direct else "http://proxy.test:1")
