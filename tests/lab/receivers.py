"""Stand-ins for PagerDuty, Slack and a webhook's owner. Each refuses what its contract does."""

from collections import Counter

from standardwebhooks import Webhook

from tests.lab.services import WEBHOOK_SECRET, StandIn

ROUTING_KEY = "0123456789abcdef0123456789abcdef"


class PagerDuty(StandIn):
    """An event opens an incident, and so pages, only if none with its key is open."""

    def __init__(self):
        super().__init__(self.enqueue)
        self.open, self.pages = {}, []
        self.settings = {"kind": "pagerduty", "url": self.url, "routing_key": ROUTING_KEY}

    def enqueue(self, request):
        event = request.json
        if (request.path, event["routing_key"]) != ("/v2/enqueue", ROUTING_KEY) or len(event["dedup_key"]) > 255:
            return (400,)
        if event["event_action"] == "resolve":
            self.open.pop(event["dedup_key"], None)
            return (202,)
        payload = event["payload"]
        if (
            len(payload["summary"]) > 1024
            or not payload["source"]
            or payload["severity"] not in {"critical", "warning"}
        ):
            return (400,)
        self.pages += [] if event["dedup_key"] in self.open else [payload]
        self.open[event["dedup_key"]] = payload
        return (202,)


class Slack(StandIn):
    """It takes one message a second."""

    def __init__(self):
        super().__init__(self.post)
        self.settings = {"kind": "slack", "url": f"{self.url}/services/T0/B0/slack-secret-path"}

    def post(self, request):
        if self.taken and request.at - self.taken[-1].at < 0.95:
            return 429, None, {"Retry-After": 1}
        return (200,) if request.json["text"] else (400,)

    @property
    def messages(self):
        return [request.json["text"] for request in self.taken]


class Owner(StandIn):
    """It checks signatures with the specification's own library, and drops an id that it has seen."""

    def __init__(self, reply=None, **options):
        super().__init__(self.receive, **options)
        self.events, self._reply = {}, reply
        self.settings = {"kind": "webhook", "url": self.url, "secret": WEBHOOK_SECRET}

    def receive(self, request):
        self.events.setdefault(
            request.headers["webhook-id"], Webhook(WEBHOOK_SECRET).verify(request.body, request.headers)
        )
        return 200, self._reply

    def data(self, kind):
        return [event["data"] for event in list(self.events.values()) if event["type"] == kind]

    @property
    def kinds(self):
        return Counter(event["type"] for event in list(self.events.values()))
