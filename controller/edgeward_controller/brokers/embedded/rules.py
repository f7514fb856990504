"""A device reaches its own topics, and a consumer reads its results; nobody reaches anything else.

`client` is the name in a certificate, or what `consumer_client` makes of it.
"""

from edgeward_controller.brokers.consumers import is_consumer_id
from edgeward_protocol.mqtt import topics


def consumer_client(consumer: str, place: int, granted: str) -> str:
    return f"{consumer} {place} {granted}"


def may_publish(client: str, topic: str) -> bool:
    if client == topics.CONTROLLER:
        return topic.startswith((f"{topics.PREFIX}/down/", f"{topics.PREFIX}/results/"))
    return (topics.parse_up(topic) or (None,))[0] == client


def may_subscribe(client: str, topic_filter: str) -> bool:
    name, *rest = client.split(" ")
    if is_consumer_id(name):
        # All that the granted filter spells out must be spelt out, so no wildcard can reach beyond it.
        return bool(rest) and topic_filter.startswith(rest[-1].partition("+")[0])
    return topic_filter == (topics.ALL_UP if client == topics.CONTROLLER else topics.down(client))
