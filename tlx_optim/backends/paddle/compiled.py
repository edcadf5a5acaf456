"""`paddle.jit.to_static` breaks its graph at the optimizer, unless `full_graph=True`."""

from tlx_optim.backends.paddle import private

hide = private.break_graph_at
swap_frame_hook = private.swap_frame_hook
is_tracing = private.is_building_program
