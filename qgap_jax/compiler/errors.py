"""The compiler's exceptions."""


class UnsupportedProgramError(Exception):
    """A backend cannot run this lane. The message tells the agent's author why."""


class InvalidIRError(RuntimeError):
    """The IR is malformed. This is a bug in the compiler, not in the agent."""
