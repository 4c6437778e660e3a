"""Whatever the PLC, the clock and the inspections do, in whatever order."""

from collections import Counter
from dataclasses import replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from service.line.handshake import Handshake, Inputs
from service.line.results import Fault, Outcome

DEADLINE, HEARTBEAT = 10, 25
OUTCOMES = [Outcome("pass"), Outcome("fail"), Outcome.error(Fault.CAMERA, "lost")]


class AnyOrder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now, self.inputs, self.rises, self.last_rise = 0, Inputs(), 0, None
        self.started, self.results, self.earned = [], [], set()
        self.handshake = Handshake(
            DEADLINE, HEARTBEAT, self.started.append, lambda *result: self.results.append(result)
        )

    def write(self, **changes):
        inputs = replace(self.inputs, **changes)
        if inputs.trigger and not self.inputs.trigger:
            self.rises, self.last_rise = self.rises + 1, (inputs.part, self.rises + 1)
            before = len(self.started)
            self.handshake.write(inputs, self.now)
            self.current = self.started[-1] if len(self.started) > before else None
        else:
            self.handshake.write(inputs, self.now)
        self.inputs = inputs

    @rule(
        trigger=st.booleans(), acknowledge=st.booleans(), part=st.integers(0, 3), beat=st.booleans()
    )
    def plc_writes_anything(self, trigger, acknowledge, part, beat):
        heartbeat = (self.inputs.heartbeat or 0) + beat
        self.write(trigger=trigger, acknowledge=acknowledge, part=part, heartbeat=heartbeat)

    @rule()
    def plc_finishes_the_handshake_and_triggers(self):
        """From any state, this leads to an inspection."""
        self.now += DEADLINE * self.handshake.outputs(self.now).busy
        for acknowledge in (False, True, False):
            beat = (self.inputs.heartbeat or 0) + 1
            self.write(trigger=False, acknowledge=acknowledge, heartbeat=beat)
        assert self.handshake.outputs(self.now).ready
        self.write(trigger=True, part=100 + self.rises)
        assert self.handshake.outputs(self.now).busy

    @rule(seconds=st.sampled_from([1, DEADLINE - 1, DEADLINE, HEARTBEAT + 1]))
    def time_passes(self, seconds):
        self.now += seconds

    @precondition(lambda self: self.started)
    @rule(back=st.integers(0, 2), outcome=st.sampled_from(OUTCOMES))
    def an_inspection_ends(self, back, outcome):
        trigger = self.started[-1 - back % len(self.started)]
        waiting = self.handshake.outputs(self.now).busy and trigger is self.current
        if outcome.verdict == "pass" and self.now - trigger.time < DEADLINE:
            self.earned.add(trigger)
        self.handshake.finish(trigger, outcome, self.now)
        assert not waiting or self.results[-1] == (trigger, outcome)

    @invariant()
    def signals_are_safe(self):
        out = self.handshake.outputs(self.now)
        assert out.ready + out.busy + out.result_ready <= 1
        assert out.passed + out.failed + out.error == 1 if out.result_ready else not out.passed
        assert not out.passed or (self.current in self.earned and out.part == self.last_rise[0])
        assert all(one in self.earned for one, result in self.results if result.verdict == "pass")
        assert len(self.results) + out.busy == self.rises
        assert set(Counter(trigger for trigger, _ in self.results).values()) <= {1}
        assert not out.busy or self.now - self.current.time < DEADLINE


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=150, stateful_step_count=25)


def test_a_trigger_that_may_be_old_starts_no_inspection():
    results = []
    handshake = Handshake(DEADLINE, HEARTBEAT, None, lambda _, result: results.append(result.fault))
    handshake.write(Inputs(heartbeat=0), 0)
    assert not handshake.outputs(0).ready
    handshake.write(Inputs(True, part=1, heartbeat=1), 0)  # It was on when the program began.
    handshake.write(Inputs(False, True, heartbeat=2), 1)
    handshake.write(Inputs(True, part=1, heartbeat=3), 2)
    handshake.write(Inputs(False, True, heartbeat=4), 3)
    handshake.write(Inputs(True, part=2, heartbeat=5), 99)  # The network held it up.
    assert results == [Fault.OUT_OF_TURN, Fault.REPEATED_PART, Fault.PLC]


def test_a_pass_does_not_wait_for_a_plc_that_is_lost():
    started = []
    handshake = Handshake(DEADLINE, HEARTBEAT, started.append, lambda *_: None)
    handshake.write(Inputs(False, heartbeat=1), 0)
    handshake.write(Inputs(True, part=1, heartbeat=2), 0)
    handshake.finish(started[0], Outcome("pass"), 1)
    assert handshake.outputs(HEARTBEAT).passed
    handshake.write(Inputs(True, part=1, heartbeat=3), HEARTBEAT + 1)
    assert handshake.outputs(HEARTBEAT + 1).fault == Fault.PLC
