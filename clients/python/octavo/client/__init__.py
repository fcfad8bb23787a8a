"""The blocking and asyncio clients, their requests and their results."""
