"""The front end for any PyTorch code.

It runs the code once and records how each value is computed, so no name of a layer matters.

1. `recorder` runs a call, and `aten` writes each operator into a `Trace`: a list of a few kinds of
   function, applied to numbered values.
2. `lowering` finds which token each value belongs to, and builds the graph that all tokens share.
3. `windows` feeds that graph from a call's arguments, for `accelerate`. `steps` feeds it from an
   episode, one step at a time, for `fastdt.trace`.
"""
