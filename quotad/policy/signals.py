"""The `signals` section. docs/signals.md has the measurements behind the defaults."""

from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from quotad.policy.base import Action, Count, Duration, NotZero, OneOrMany, Percent, Section

Threshold = Annotated[Count, NotZero]


def _at_least(shortest: int) -> AfterValidator:
    def check(seconds: float) -> float:
        if seconds < shortest:
            raise ValueError(f"this cannot be measured over less than {shortest}s; lengthen it")
        return seconds

    return AfterValidator(check)


Span = Annotated[Duration, _at_least(1)]


Total = Literal["cpu_time", "disk_written", "flows", "destinations", "processes", "files", "denials", "repeats"]
"""What the daemon counts for each sandbox."""


class Signal(Section):
    watches: ClassVar[Total]
    """It fires when this has grown by more than `above` within `span`."""

    enabled: bool = True
    """With `false` it is not counted."""
    action: Action | None = None
    """Trip the breaker with this action. Omitted: only alert."""
    above: float
    span: float


class SustainedCpu(Signal):
    """Average use of the cores that the sandbox is allowed."""

    watches = "cpu_time"
    above: Percent = 0.7
    """The threshold."""
    span: Span = Field(600.0, alias="for")
    """The window."""


class ProcessBurst(Signal):
    """New processes. Threads do not count."""

    watches = "processes"
    above: Threshold = 20_000
    """The threshold."""
    span: Span = Field(30.0, alias="per")
    """The window."""


class FileBurst(Signal):
    """New files, folders and links."""

    watches = "files"
    above: Threshold = 250_000
    """The threshold."""
    span: Span = Field(60.0, alias="per")
    """The window."""


class RequestBurst(Signal):
    """New outbound flows."""

    watches = "flows"
    above: Threshold = 3000
    """The threshold."""
    span: Span = Field(10.0, alias="per")
    """The window."""


class PortScan(Signal):
    """Distinct destinations, each an address and a port."""

    watches = "destinations"
    above: Threshold = 150
    """The threshold."""
    span: Span = Field(300.0, alias="per")
    """The window."""


class DeniedBurst(Signal):
    """Refused outbound packets, look-ups and names."""

    watches = "denials"
    above: Threshold = 300
    """The threshold."""
    # Denials are collected every few seconds.
    span: Annotated[Duration, _at_least(10)] = Field(60.0, alias="per")
    """The window."""


class Loop(Signal):
    """The same call again and again, alone or in a cycle. Past the threshold it is refused too."""

    watches = "repeats"
    above: Threshold = 5
    """The threshold."""
    span: Span = Field(600.0, alias="per")
    """The window."""
    polling_tools: Annotated[tuple[str, ...], OneOrMany] = ()
    """Tools that an agent may call again and again."""


class Signals(Section):
    """Hints that support the quotas. Each alerts, and trips only if it is given an action."""

    sustained_cpu: SustainedCpu = SustainedCpu()
    process_burst: ProcessBurst = ProcessBurst()
    file_burst: FileBurst = FileBurst()
    request_burst: RequestBurst = RequestBurst()
    port_scan: PortScan = PortScan()
    denied_burst: DeniedBurst = DeniedBurst()
    loop: Loop = Loop()

    @cached_property
    def enabled(self) -> dict[str, Signal]:
        """By rule."""
        signals = {f"signals.{name}": getattr(self, name) for name in Signals.model_fields}
        return {rule: signal for rule, signal in signals.items() if signal.enabled}
