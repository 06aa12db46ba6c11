"""Variables that tell trackers and hubs not to try the network.

The kernel is what stops them. These only save them from failing, or from retrying for minutes.
"""

from collections.abc import Mapping
from pathlib import Path

_OFFLINE = {
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "NEPTUNE_MODE": "debug",
    "WANDB_MODE": "disabled",  # An "offline" run could be synced later by mistake.
}


def offline_variables(current: Mapping[str, str], temporary: Path) -> dict[str, str]:
    """What to add to the environment `current`. Trackers may write below `temporary`."""
    variables = dict(_OFFLINE)
    uri = current.get("MLFLOW_TRACKING_URI", "")
    if uri.startswith(("http", "databricks", "postgresql", "mysql", "mssql")):
        variables["MLFLOW_TRACKING_URI"] = (temporary / "mlruns").as_uri()
        variables["MLFLOW_ALLOW_FILE_STORE"] = "true"
    return variables
