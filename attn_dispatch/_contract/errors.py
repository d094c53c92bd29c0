"""The exceptions and the warning that the package raises."""


class InvalidInputError(ValueError):
    """The call is wrong on every backend."""


class NoBackendError(RuntimeError):
    """The call is valid, but no allowed backend can serve it."""


class BackendWarning(UserWarning):
    """A plugin is broken, an accelerator call runs on `reference`, or tuning distrusts a kernel."""


class BackendUnavailable(Exception):
    """Raised by a backend's probe to say why it cannot run here, and how to change that."""

    def __init__(self, reason: str, fix: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.fix = fix


def is_fault(error: BaseException) -> bool:
    """Whether an error from a plugin's code is the plugin's own: even `sys.exit()`, not Ctrl-C."""
    return not isinstance(error, KeyboardInterrupt)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
