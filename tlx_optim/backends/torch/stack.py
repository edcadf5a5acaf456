"""Choose how each batch of a matrix rule runs on torch, in one process or across ranks."""

from collections.abc import Sequence

from tlx_optim.backends.torch import owners, private, shard_means, shards
from tlx_optim.common.aliases import Tensor
from tlx_optim.ir.code import WEIGHT
from tlx_optim.kernels.stacked import Job, Stack

#: Smaller weights are quicker to copy into a stack than to update one by one.
_LEAST_VALUES_IN_PLACE = 1 << 16


class TorchStack(Stack):
    def execute(self, jobs: Sequence[Job]) -> None:
        staged = []
        for job, ranks in zip(jobs, owners.ranks_of(jobs)):
            weight = job.columns[WEIGHT][0]
            if shards.is_sharded(weight) and shard_means.serves(job):
                shard_means.execute(self.backend, job)
            elif ranks is not owners.ALONE:
                staged.append((job, ranks))
            elif job.code.has_products and weight.numel() >= _LEAST_VALUES_IN_PLACE:
                owners.execute(self.backend, [(job, ranks)])
            else:
                self.execute_one(job)
        owners.execute(self.backend, staged)

    def store(self, targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        private.foreach_copy_(list(targets), list(values))
