"""What the config.json of a model of timm says, beyond what its tensors show."""

from collections.abc import Mapping
from typing import Any

# They act only on the classifier, on the first weights or in training.
_HARMLESS = "num_classes", "weight_init", "fix_init", "zero_init_last"
_DROPOUTS = "drop_rate", "drop_path_rate", "drop_block_rate"


def odd_arguments(
    config: Mapping[str, Any], free: tuple[str, ...], plain: Mapping[str, tuple[Any, ...]]
) -> list[str]:
    """List the arguments that may make a network compute something else, as "name=value".

    Those in `free` may have any value, and those in `plain` the listed ones. Any other is odd.
    """
    arguments = dict(config.get("model_args") or {})
    if "global_pool" in config:
        arguments.setdefault("global_pool", config["global_pool"])
    return [
        f"{name}={value}"
        for name, value in arguments.items()
        if name not in (*_HARMLESS, *free)
        and not name.endswith(_DROPOUTS)
        and value not in plain.get(name, ())
    ]
