"""Many replicas behind one API. Ray Serve runs them, and a gateway routes the requests."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["build"]


def build(args: Mapping[str, Any]) -> "Application":
    """The Ray Serve application. `args` holds `model` and any flags of `reprise serve`."""
    from reprise.fleet.application import application
    from reprise.fleet.settings import read_serve_args

    return application(read_serve_args(args))
