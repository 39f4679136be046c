"""A Slack incoming webhook."""

import html

from quotad.alerts.receiver import Receiver
from quotad.core.incidents import Incident
from quotad.outbound.retrying import Lane
from quotad.outbound.secrets import Secret

# Slack cuts a message at 40,000 characters, and escaping can make one five times as long.
_LONGEST = 7000


class Slack(Receiver):
    url: Secret

    def new_lane(self) -> Lane:
        return Lane(width=1, gap=1)

    async def send(self, incident: Incident, resolved: bool) -> None:
        firing = [f"[{incident.alert.severity}] {incident.title}", *incident.lines()]
        text = "\n".join([f"[resolved] {incident.title}"] if resolved else firing)
        if len(text) > _LONGEST:
            # The labels come first and can be long; the commands come last and matter more.
            text = text[: _LONGEST // 2] + " … " + text[-_LONGEST // 2 :]
        message = {"text": html.escape(text, quote=False), "mrkdwn": False, "unfurl_links": False}
        await self.request("POST", self.url.reveal(), json=message)
