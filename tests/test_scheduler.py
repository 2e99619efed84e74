from hypothesis import given
from hypothesis import strategies as st

from engines.decoding.scheduler import Scheduler, Sequence

SLOTS = 8
REQUESTS = st.lists(
    st.fixed_dictionaries(
        {
            "prompt_length": st.integers(3, 40),
            "width": st.integers(1, SLOTS),
            "detects": st.booleans(),
            "arrives": st.integers(0, 20),
            "tokens": st.integers(1, 10),
            "aborted_at": st.none() | st.integers(0, 40),
        }
    ),
    max_size=12,
)


@given(REQUESTS, st.integers(SLOTS, 3 * SLOTS))
def test_every_sequence_gets_each_position_once_in_slots_of_its_own(requests, lanes):
    scheduler = Scheduler(SLOTS, lanes)
    live, fed, arrivals, admissions = {}, {}, [], []
    for step in range(1000):
        for request in (request for request in requests if request["arrives"] == step):
            sequence = Sequence(
                request["prompt_length"], request["width"], request["detects"] * (request["prompt_length"] - 2)
            )
            live[sequence], fed[sequence] = request, 0
            scheduler.add(sequence)
            arrivals.append(sequence)
        plan = scheduler.plan()
        admissions += plan.admitted

        held = [slot for sequence in scheduler.running for slot in sequence.slots]
        assert len(set(held)) == len(held)
        assert set(plan.slots) <= set(held) <= set(range(SLOTS))
        assert len(plan.slots) <= lanes
        for sequence in scheduler.running:
            positions = [at for slot, at in zip(plan.slots, plan.positions, strict=True) if slot == sequence.slots[0]]
            assert positions == list(range(fed[sequence], sequence.fed)) != []
            assert not positions[0] < sequence.barrier <= positions[-1]
            assert (sequence in plan.choosing) == (sequence.fed >= sequence.prompt_length)
            fed[sequence] = sequence.fed
        for sequence, sources in plan.choosing.items():
            last_positions = dict(zip(plan.slots, plan.positions, strict=True))
            assert [last_positions[slot] for slot in sources] == [sequence.fed - 1] * sequence.width
            assert set(sources) <= set(sequence.slots)

        for sequence, request in list(live.items()):
            if sequence.fed >= sequence.prompt_length + request["tokens"] or request["aborted_at"] == step:
                scheduler.remove(sequence)
                del live[sequence]
        if step > 20 and not scheduler:
            break

    assert not live
    assert admissions == [sequence for sequence in arrivals if sequence in admissions]
    scheduler.add(widest := Sequence(3, SLOTS))
    assert scheduler.plan().admitted == [widest]
