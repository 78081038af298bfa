"""Describing a problem, and its derivatives."""

from calls import Call
from calls.models import balancing, regulating

CALLS = [
    Call("Problem and a gradient: plants", 1000, lambda n: balancing(n).evaluate().gradient),
    Call("The same, linear: states", 10, lambda n: regulating(n, duration=200).evaluate().gradient),
]
