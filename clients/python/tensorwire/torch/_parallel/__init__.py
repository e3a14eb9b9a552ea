"""Data-parallel training: a `Trainer` for each session of a group, whose steps add up their gradients."""
