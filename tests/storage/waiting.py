import asyncio


async def until(condition):
    async with asyncio.timeout(30):
        while not await condition():
            await asyncio.sleep(0.02)


async def until_gone(storage, key):
    async def gone():
        return await storage.get(key) is None

    await until(gone)
