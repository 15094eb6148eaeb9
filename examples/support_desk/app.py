"""The web app. It is only a client, so workers can come and go under it.

usage: python app.py [PORT]
"""

import sys
from contextlib import aclosing
from pathlib import Path

from aiohttp import web

from protolink_bus import AgentClient, ProtolinkError, RunContext

CLIENT = web.AppKey("client", AgentClient)
routes = web.RouteTableDef()


@routes.get("/")
async def page(request):
    return web.FileResponse(Path(__file__).with_name("page.html"))


@routes.post("/chat")
async def chat(request):
    body, response = await request.json(), web.StreamResponse(headers={"Content-Type": "text/plain; charset=utf-8"})
    await response.prepare(request)
    context = RunContext(session_id=body["session"])
    answer = request.app[CLIENT].stream("triage", body["text"], context=context, if_busy="steer", until_end=True)
    try:
        async with aclosing(answer):
            async for text in answer:
                await response.write(text.encode())
    except ProtolinkError as error:
        await response.write(f"\n[{error}]".encode())
    return response


@routes.get("/approvals")
async def approvals(request):
    return web.json_response([{"id": each.id, **each.action.payload} for each in await request.app[CLIENT].approvals()])


@routes.post("/approvals")
async def decide(request):
    body, client = await request.json(), request.app[CLIENT]
    try:
        if body["approve"]:
            await client.approve(body["id"], args={"euros": body["euros"]})
        else:
            await client.deny(body["id"])
    except ProtolinkError as error:
        raise web.HTTPConflict(text=str(error)) from None
    return web.Response()


@web.middleware
async def own_page_only(request, handler):
    """Another site's page must not approve a refund. A real desk also signs its customers and its staff in."""
    is_json = request.method == "GET" or request.content_type == "application/json"
    if not is_json or request.url.host not in ("127.0.0.1", "localhost"):
        raise web.HTTPForbidden
    return await handler(request)


def create_app(**settings):
    async def connected(app):
        async with AgentClient(**settings) as app[CLIENT]:
            yield

    app = web.Application(middlewares=[own_page_only])
    app.add_routes(routes)
    app.cleanup_ctx.append(connected)
    return app


if __name__ == "__main__":
    try:
        web.run_app(create_app(), host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8080)
    except (ProtolinkError, OSError) as error:
        sys.exit(str(error))
