"""The errors that this project raises on purpose. Each message names a cause and, where there is one, a fix."""

import re

_PASSING_RUNTIME_ERROR = re.compile("CUDA error|CUBLAS|NCCL|gloo|connection|timed out", re.IGNORECASE)
_NETWORK_LIBRARIES = ("aiohttp", "botocore", "httpcore", "httpx", "prefect", "urllib3", "torch.distributed")


class MctsDpoError(Exception):
    """A failure whose message is enough: no traceback is shown."""


class FinalError(MctsDpoError):
    """Trying again cannot help, so the stage is not retried."""


class UserError(FinalError):
    """A mistake in the command, the config or the data. The command exits with 2."""


class PluginError(UserError):
    """A user's own code failed. The message holds its traceback."""


class UnwritableError(UserError):
    """The model's chat template cannot write a conversation as it was given."""


class RefusedRequestError(UserError):
    """A server will not take this request, though it may take others."""


class DamagedFileError(FinalError):
    """A stored file is missing or does not match its checksum."""


class LeaseError(FinalError):
    """Another process is advancing this run."""


class EngineError(MctsDpoError):
    """The engine failed, or does not serve the weights it was given."""


class StoreError(MctsDpoError):
    """The store could not be reached."""


class TrainerError(MctsDpoError):
    """A trainer process died."""


def is_out_of_memory(error: BaseException) -> bool:
    said = isinstance(error, RuntimeError) and re.search("out of memory|allocate memory", str(error))
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or bool(said)


def may_pass(error: BaseException) -> bool:
    """Whether another attempt could go differently: after an outage or a lost process, but not after a bug."""
    if isinstance(error, MctsDpoError):
        return not isinstance(error, FinalError)
    return (
        isinstance(error, OSError | EOFError)
        or is_out_of_memory(error)
        or any(kind.__module__.startswith(_NETWORK_LIBRARIES) for kind in type(error).__mro__)
        or (isinstance(error, RuntimeError) and bool(_PASSING_RUNTIME_ERROR.search(str(error))))
    )
