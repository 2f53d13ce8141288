from reprise.engine.delta import OutputCollector


def collect(requests, deltas):
    """The outputs of these requests, from deltas that may be of others too."""
    collector = OutputCollector(requests)
    for delta in deltas:
        if delta.request_id in collector.outputs:
            collector.add(delta)
    return list(collector.outputs.values())
