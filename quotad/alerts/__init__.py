"""Alert receivers, one to a file."""

from typing import Annotated

from quotad.alerts.alertmanager import Alertmanager
from quotad.alerts.pagerduty import PagerDuty
from quotad.alerts.receiver import Receiver
from quotad.alerts.slack import Slack
from quotad.alerts.webhook import Webhook
from quotad.policy.base import by_kind

_KINDS = {"alertmanager": Alertmanager, "pagerduty": PagerDuty, "slack": Slack, "webhook": Webhook}
AnyReceiver = Annotated[Receiver, by_kind(_KINDS)]
