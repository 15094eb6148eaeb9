"""The page for a browser that is turned away. It stands alone, since the app's files need the token too."""

from html import escape

from aiohttp import web

from ..page import WEB, policy_hash

_STYLE = """
body { display: grid; place-items: center; min-height: 100dvh; padding: 16px; font-size: 14px; }
main { width: min(420px, 100%); }
form .button { height: 40px; }
form input { font-size: 16px; }
"""
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title} · Protolink Bus</title>
<style>{style}</style>
<main class="card stack"><h1>{title}</h1>{body}</main>
</html>
"""
_FORM = """<p class="muted">Open the link that the server printed, or enter the token from that link.</p>
{wrong}<form class="stack">{kept}
<label>Token <input name="token" type="password" autocomplete="current-password" required autofocus></label>
<button class="button primary">Sign in</button>
</form>"""


def sign_in_page(request: web.Request) -> web.Response:
    """Its form asks for the same address again, with the token."""
    kept = "".join(
        f'<input type="hidden" name="{escape(name)}" value="{escape(value)}">'
        for name, value in request.query.items()
        if name != "token"
    )
    wrong = '<p class="notice bad" role="alert">That token is wrong. The server may have a new one.</p>'
    form = _FORM.format(kept=kept, wrong=wrong if "token" in request.query else "")
    return _respond(401, "This dashboard needs its token", form)


def refusal_page(status: int, reason: str) -> web.Response:
    return _respond(status, "This page cannot be shown", f"<p>{escape(reason)}</p>")


def _respond(status: int, title: str, body: str) -> web.Response:
    style = "".join((WEB / f"ui/{name}.css").read_text("utf-8") for name in ("tokens", "base", "components")) + _STYLE
    policy = "default-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    return web.Response(
        status=status,
        text=_PAGE.format(title=title, style=style, body=body),
        content_type="text/html",
        headers={"Content-Security-Policy": f"{policy}; style-src {policy_hash(style)}"},
    )
