"""The errors that nbgpu raises, and its warning."""


class NbgpuError(Exception):
    """Base of every nbgpu error. The message is the `cause`, then any `advice` on what to type."""

    advice = ""

    def __init__(self, *arguments: object, advice: str = "") -> None:
        super().__init__(*arguments)
        self.advice = advice

    @property
    def cause(self) -> str:
        return super().__str__() if self.advice else str(self)

    def __str__(self) -> str:
        cause = super().__str__()
        separator = "\n" if "\n" in cause else " "
        return f"{cause}{separator}{self.advice}" if self.advice else cause

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback, and still fails the cell.
        return [str(self)]


class UsageError(NbgpuError, ValueError):
    """An argument or option that makes no sense."""


class DriverError(NbgpuError):
    """The NVIDIA driver is installed but does not work."""


class BindingError(NbgpuError):
    """A binding that cannot take effect."""


class NoFreeGpuError(BindingError):
    """There are GPUs, but too few of them are free."""


class DeviceError(NbgpuError):
    """Work on a device failed, or the device cannot be waited for."""


class UnavailableError(NbgpuError):
    """An optional library that this call needs is missing or unusable."""


class NbgpuWarning(UserWarning):
    """Something worked, but not as well as it should."""


def from_signal_handler(error: BaseException) -> bool:
    """Return whether a signal's handler raised this, which makes it the user's to catch.

    A handler is the one function that is given the very frame which it seems to be called from.
    """
    entry = error.__traceback__
    while entry and entry.tb_next:
        caller, entry = entry.tb_frame, entry.tb_next
        frame = entry.tb_frame
        for value in frame.f_locals.values():
            if any(each is caller for each in (value if type(value) is tuple else [value])):
                return not str(frame.f_globals.get("__name__")).startswith("nbgpu.")
    return False
