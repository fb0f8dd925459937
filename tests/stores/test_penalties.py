"""A sentence never grows, by the step in Python and by its twin in Lua."""

import pytest

from django_throttlekit.core.rates import DAY, HOUR, MINUTE
from django_throttlekit.core.types import Op
from tests.stores.test_step import offend, penalty, twins  # noqa: F401


@pytest.mark.parametrize("later_steps", [(), (DAY,)])
def test_a_shortened_sentence_stays_short_when_the_penalty_is_lengthened(
    twins,  # noqa: F811
    clock,
    later_steps,
):
    long, short = penalty(HOUR, *later_steps), penalty(5 * MINUTE, *later_steps)
    offend(twins, long)
    clock.ms += MINUTE
    assert offend(twins, short) == offend(twins, long) == 4 * MINUTE
    clock.ms += 4 * MINUTE
    assert not twins.one(Op.HIT, long).over
    assert offend(twins, long) == (DAY if later_steps else HOUR)


@pytest.mark.parametrize("later_steps", [(), (DAY,)])
def test_a_sentence_that_a_shorter_penalty_has_ended_stays_ended(twins, clock, later_steps):  # noqa: F811
    long, short = penalty(HOUR, *later_steps), penalty(MINUTE, *later_steps)
    offend(twins, long)
    clock.ms += 2 * MINUTE
    assert not twins.one(Op.HIT, short).over
    assert not twins.one(Op.HIT, long).over
    assert offend(twins, long) == (DAY if later_steps else HOUR)
