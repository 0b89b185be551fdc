"""Gives a worker many instances without starting their engines."""


async def add_unloaded(node, count):
    """They are on GPU 0, and their models are cold-0, cold-1 and so on. The node needs `engine_sockets`."""
    allocation = {"devices": [0], "fraction": 0.5}
    cold = [
        {"id": f"cold-{n}", "spec": {"alias": f"cold-{n}", "fake": True}, "allocation": allocation, "warm": False}
        for n in range(count)
    ]
    reply = await node.post("/orders", {"term": {"store_id": "nobody's", "number": 1}, "assign": cold}, role="worker")
    assert reply.status == 200, reply
