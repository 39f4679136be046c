"""A service that actions call, and the settings that declare them."""

from tests.lab.services import StandIn

SECRET = "the-billing-credential"


class Billing(StandIn):
    def __init__(self):
        super().__init__()
        refund = {
            "summary": "Refund ${amount} on order {order} to {recipient}.",
            "method": "put",
            "url": f"{self.url}/orders/{{order}}/refund",
            "parameters": {
                "order": {"max_length": "40"},
                "amount": {"type": "number", "min": "0"},
                "recipient": {},
                "note": {"optional": "true", "send_as": "Note"},
            },
            "credential": SECRET,
            "timeout": "1s",
        }
        draft = {"summary": "Save a draft.", "method": "POST", "url": f"{self.url}/drafts", "reversible": True}
        self.settings = {"refund": refund, "draft": draft}


def refund(amount=80, recipient="customer@example.org", order="1041", **more):
    parameters = {"order": order, "amount": amount, "recipient": recipient}
    return {"action": "refund", "parameters": parameters, "reason": "The customer was charged twice.", **more}
