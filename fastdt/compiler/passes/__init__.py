"""Rewrites of a graph that keep its outputs and save work, and two analyses of the result.

The analyses are `stages` and `layout`. `compiler.optimise` has the order of the rewrites.
"""
