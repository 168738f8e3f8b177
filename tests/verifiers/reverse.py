"""A taskset for `verifiers`, which runs in that library's own virtual environment."""

import verifiers.v1 as vf


class ReverseTask(vf.Task[vf.TaskData]):
    @vf.reward(weight=2.0)
    async def is_reversed(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == self.data.prompt[::-1])


class ReverseTaskset(vf.Taskset[ReverseTask, vf.TasksetConfig]):
    def load(self) -> list[ReverseTask]:
        return [ReverseTask(vf.TaskData(idx=n, prompt=word), self.config.task) for n, word in enumerate(["on", "pots"])]


__all__ = ["ReverseTaskset"]
