"""The paper's model on HalfCheetah data of mixed quality. The control clones all of that data."""

from functools import partial

from benchmarks.learning.locomotion import beside_cloning

run = partial(beside_cloning, "halfcheetah")
