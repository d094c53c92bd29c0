"""From a call to its kernel: binding, plans, autograd and the ops that torch sees."""
