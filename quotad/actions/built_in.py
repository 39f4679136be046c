"""The actions that every node has. The first two become overrides, and the third lets a tool call through once."""

from typing import Annotated

from pydantic import BaseModel, Field

from quotad.actions.action import Description, Parameters, as_text
from quotad.core import budgets
from quotad.errors import BadInput
from quotad.policy import addresses
from quotad.policy.base import AnyCase, Duration
from quotad.policy.network import PUBLIC, Destination, NetworkPolicy
from quotad.policy.schema import Budgets
from quotad.policy.units import format_duration

RAISE_BUDGET, OPEN_DESTINATION, TOOL_CALL = "raise_budget", "open_destination", "tool_call"
_LONGEST = 86400


class _ForAWhile(BaseModel, extra="forbid"):
    duration: Annotated[Duration, Field(le=_LONGEST)] = 3600.0


class _Raising(_ForAWhile):
    budget: Annotated[str, AnyCase]
    amount: str | int | float


class _Opening(_ForAWhile):
    destination: Annotated[str, Field(max_length=300)]


class RaiseBudget:
    def check(self, given: Parameters) -> Parameters:
        asked = _Raising.model_validate(given)
        if (name := asked.budget.removeprefix("budgets.")) not in budgets.NAMES:
            raise BadInput(f"give `budget`, one of {', '.join(budgets.NAMES)}, and its new total as `amount`")
        amount = Budgets.model_validate({name: asked.amount}).as_written()[name]
        return {"budget": name, "amount": str(amount), "duration": format_duration(asked.duration)}

    def describe(self, parameters: Parameters) -> Description:
        budget, amount = parameters["budget"], parameters["amount"]
        sentence = f"Set this session's {budget} budget to {amount}, for {parameters['duration']}."
        cost = f"up to {amount} in all" if budget == "api_usd" else "whatever the session then uses"
        return Description(sentence, f"budgets.{budget}", {"amount": amount}, cost=cost)

    def fields(self, parameters: Parameters) -> Parameters:
        name = parameters["budget"]
        return {"zone": name, "amount": Budgets.model_validate({name: parameters["amount"]}).as_numbers()[name]}

    def override(self, parameters: Parameters) -> tuple[str, str]:
        return f"budgets.{parameters['budget']}", parameters["amount"]


class OpenDestination:
    def check(self, given: Parameters) -> Parameters:
        asked = _Opening.model_validate(given)
        rule = Destination.model_validate(asked.destination)
        is_one = rule.network.num_addresses == 1 if rule.network else rule.host != PUBLIC and "*" not in rule.host
        if not is_one or (rule.network and addresses.is_wholly_private(rule.network)):
            raise BadInput("`destination` must be one public name or address, with or without a port")
        NetworkPolicy.model_validate({"allow": [rule]})
        return {"destination": str(rule), "duration": format_duration(asked.duration)}

    def describe(self, parameters: Parameters) -> Description:
        destination = parameters["destination"]
        sentence = f"Let this session connect to {destination}, for {parameters['duration']}."
        data = {"anything": "that the sandbox can read, up to its network_sent budget"}
        return Description(sentence, destination, {"destination": destination}, data)

    def fields(self, parameters: Parameters) -> Parameters:
        return {"zone": Destination.model_validate(parameters["destination"]).host}

    def override(self, parameters: Parameters) -> tuple[str, str]:
        return "network.allow", parameters["destination"]


class ToolCall:
    def check(self, given: Parameters) -> Parameters:
        raise BadInput("only `quotad hook` proposes tool calls")

    def describe(self, parameters: Parameters) -> Description:
        risky = as_text({name: parameters[name] for name in ("command", "paths") if parameters[name]})
        data = parameters["shown"] or {"whatever": "the tool sends, within the session's network policy"}
        return Description(
            f"Let the agent use its {parameters['tool']} tool once.", "its sandbox", risky, data, "unknown"
        )

    def fields(self, parameters: Parameters) -> Parameters:
        return {}
