"""`torch.compile` breaks its graph at the optimizer.

This does what `torch.compiler.disable` does, but that would import the whole compiler, which
takes seconds, and could not hand the loss function back to it.
"""

from typing import Any

from torch._C._dynamo import eval_frame

swap_frame_hook = eval_frame.set_eval_frame


def shield(function: Any) -> None:
    function._torchdynamo_disable = True
    function._torchdynamo_disable_msg = (
        "tlx_optim runs between graphs, so that the learning rate stays live: leave out "
        "fullgraph=True, or use it on the model alone"
    )
    if hasattr(eval_frame, "set_code_exec_strategy"):
        action = eval_frame._FrameAction
        strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
    else:
        eval_frame.skip_code(function.__code__)
