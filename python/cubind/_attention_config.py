"""The type of attention's `config`."""

from typing import TypedDict


class AttentionConfig(TypedDict, total=False):
    """Knobs of the Hopper kernels, which change speed but not accuracy. A knob that is left out is chosen for you.

    docs/attention-kernels.md gives their values and defaults.
    """

    forward_warpgroups: int
    forward_step_keys: int
    forward_stages: int
    forward_q_in_registers: int
    forward_take_turns: int
    forward_overlap_softmax: int
    backward_dq: int
    backward_stages: int
    backward_split_columns: int
    dq_stages: int
    dq_q_in_registers: int
    l2_mib: int
