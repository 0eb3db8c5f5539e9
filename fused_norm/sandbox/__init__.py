"""Runs the user's code on copies of all that it can reach, with fake tensors.

A forked process would need no copies. But it can use neither CUDA nor, once its parent has run a backward on a machine
with a GPU, autograd.
"""
