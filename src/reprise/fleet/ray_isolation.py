"""Starting a local Ray that listens on loopback alone and calls no other host."""

import os
import secrets
import site
from importlib import import_module
from pathlib import Path
from typing import Any


def isolated_environment(scratch: Path) -> dict[str, str]:
    """It must be in place before Ray is imported."""
    # Without this file in its home, Ray asks three clouds' metadata services where it is.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(scratch),
        "PYTHONUSERBASE": site.getuserbase(),
        # Having opted out, Ray may still send one report to say so.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "unsent:",
        # Despite its name, this keeps Ray on loopback on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Ray runs the code of whoever reaches its ports, and other users of the machine can.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # On a machine with a TPU, Ray asks the metadata service for those that are unset.
        **{name: os.environ.get(name, value) for name, value in _TPU.items()},
    }


def keep_replica_on_loopback() -> None:
    """Serve opens a gRPC port in each replica, on every interface, and has no setting for it."""
    serving: Any = import_module("ray.serve._private.replica")
    bind = serving.add_port_to_grpc_server
    serving.add_port_to_grpc_server = lambda server, _: bind(server, "127.0.0.1:0")


_TPU = {
    "TPU_ACCELERATOR_TYPE": "v4-8",
    "TPU_NAME": "none",
    "TPU_TOPOLOGY": "2x2x1",
    "TPU_WORKER_ID": "0",
}
