"""The MDP, its exact solution, generators and importers.

Array shapes in this package use these sizes:

    I: instances.
    H, S, A: steps, states and actions.
    L: layers, which is H, or 1 for a stationary MDP.
    B: the maximum number of successors of an (h, s, a).
    C: the maximum number of (next state, reward) outcomes of an (h, s, a).

A *row* is the last axis of a transition array, which describes one (h, s, a). An entry of a row is
*possible* if its probability is positive; the other entries are padding. An action is *missing* in
a state if it is not available there.
"""
