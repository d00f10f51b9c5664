"""The paper's model on Hopper data of mixed quality. The control clones all of that data."""

from functools import partial

from benchmarks.learning.locomotion import beside_cloning

# The mean return is under 200. At the paper's scale of 1,000, the recipe's few updates learn too
# little from the return token.
run = partial(beside_cloning, "hopper", return_scale=300)
