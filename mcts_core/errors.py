"""The errors that this project raises on purpose. Each message names a cause and, where there is one, a fix."""


class MctsDpoError(Exception):
    """A failure whose message is enough: no traceback is shown."""


class FinalError(MctsDpoError):
    """Trying again cannot help, so the stage is not retried."""


class UserError(FinalError):
    """A mistake in the command, the config or the data. The command exits with 2."""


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
