"""A device reaches its own topics and nothing else. `client` is the name in its certificate."""

from edgeward_protocol.mqtt import topics


def may_publish(client: str, topic: str) -> bool:
    if client == topics.CONTROLLER:
        return topic.startswith(f"{topics.PREFIX}/down/")
    return (topics.parse_up(topic) or (None,))[0] == client


def may_subscribe(client: str, topic_filter: str) -> bool:
    return topic_filter == (topics.ALL_UP if client == topics.CONTROLLER else topics.down(client))
