"""The handshake with the PLC, as a state machine. It knows no Modbus, and is told the time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from service.line.results import LATE, Fault, Outcome, Trigger

NO_PLC = Outcome.error(Fault.PLC, "the PLC's heartbeat has stopped")


@dataclass(frozen=True)
class Inputs:
    """What the PLC writes. None stands for a signal that it has not written yet."""

    trigger: bool | None = None
    acknowledge: bool = False
    product: int = 0
    part: int = 0
    heartbeat: int | None = None


@dataclass(frozen=True)
class Outputs:
    ready: bool
    busy: bool
    result_ready: bool
    passed: bool
    failed: bool
    error: bool
    fault: Fault
    part: int  # Of the last trigger.


class Handshake:
    """Each rise of the trigger gets exactly one call of `on_result`."""

    def __init__(
        self,
        deadline: float,
        heartbeat: float,
        on_trigger: Callable[[Trigger], None],
        on_result: Callable[[Trigger, Outcome], None],
    ) -> None:
        """Takes seconds. With a `heartbeat` of 0, the PLC never counts as lost."""
        self._deadline, self._heartbeat = deadline, heartbeat
        self._on_trigger, self._on_result = on_trigger, on_result
        self._inputs, self._last_beat = Inputs(), -math.inf
        self._part: int | None = None
        self._busy: Trigger | None = None
        self._result: Outcome | None = None  # Stays until the PLC acknowledges it.

    def plc_is_lost(self, now: float) -> bool:
        return bool(self._heartbeat) and now - self._last_beat > self._heartbeat

    def write(self, inputs: Inputs, now: float) -> None:
        self.tick(now)
        # Judged before this write counts: a trigger that comes after a silence may be old.
        was_lost, old, self._inputs = self.plc_is_lost(now), self._inputs, inputs
        if inputs.heartbeat != old.heartbeat:
            self._last_beat = now
        if inputs.acknowledge and not old.acknowledge:
            self._result = None
        if inputs.trigger and not old.trigger:
            refusal = NO_PLC if was_lost else self._refusal(old, inputs)
            if self._busy:
                self._end(Outcome.error(Fault.OUT_OF_TURN, "the next trigger came first"))
            self._busy = Trigger(inputs.part, inputs.product, now, now + self._deadline)
            self._part, self._result = inputs.part, None
            if refusal:
                self._end(refusal)
            else:
                self._on_trigger(self._busy)

    def _refusal(self, old: Inputs, inputs: Inputs) -> Outcome | None:
        if old.trigger is None:
            return Outcome.error(Fault.OUT_OF_TURN, "the trigger was on before this program began")
        if self._busy or self._result or inputs.acknowledge:
            return Outcome.error(Fault.OUT_OF_TURN, "the last part's handshake was not finished")
        if inputs.part == self._part:  # Nothing could tell its frame from the last one's.
            return Outcome.error(Fault.REPEATED_PART, "the last trigger had this part number too")
        return None

    def finish(self, trigger: Trigger, outcome: Outcome, now: float) -> None:
        """An outcome is dropped if its trigger already has a result."""
        self.tick(now)
        if trigger is self._busy:
            self._end(outcome)

    def tick(self, now: float) -> None:
        if self._busy and now >= self._busy.deadline:
            self._end(LATE)
        if self.plc_is_lost(now):
            if self._busy:
                self._end(NO_PLC)
            elif self._result:  # A PLC that starts again must not find an old pass.
                self._result = NO_PLC

    def _end(self, outcome: Outcome) -> None:
        assert self._busy
        trigger, self._busy, self._result = self._busy, None, outcome
        self._on_result(trigger, outcome)

    def outputs(self, now: float, equipment: Fault = Fault.NONE) -> Outputs:
        """`equipment` says what is lost. Between parts, that shows as an error."""
        self.tick(now)
        result, inputs, idle = self._result, self._inputs, not (self._busy or self._result)
        standing = Fault.PLC if self.plc_is_lost(now) else equipment
        fault = result.fault if result else standing if idle else Fault.NONE
        return Outputs(
            ready=idle and not fault and inputs.trigger is False and not inputs.acknowledge,
            busy=self._busy is not None,
            result_ready=result is not None,
            passed=result is not None and result.verdict == "pass",
            failed=result is not None and result.verdict == "fail",
            error=bool(fault),
            fault=fault,
            part=self._part or 0,
        )
