"""The errors that fusedvit raises on purpose. Imports nothing, so anyone may import it."""


class FusedVitError(Exception):
    """Base of every error below."""


class CheckpointError(FusedVitError):
    """A checkpoint or its config cannot be used."""


class InputError(FusedVitError, ValueError):
    """A picture, a tensor, a grid or an option is wrong."""


class BackendError(FusedVitError):
    """The backend or attention library that was asked for by name cannot run here."""
