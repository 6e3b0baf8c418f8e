"""Defaults for the attributes that older store formats lack. They apply on reading; no store is rewritten."""

from contextlib import suppress
from typing import Any

from dcq_dask.io.alignment import get_canonical_name


def _upgrade_version_1_settings(settings: dict[str, Any], from_covariance: bool) -> dict[str, Any]:
    """Return `settings` with the options that reproduce the behavior of format 1.

    That version never standardized a covariance input, and did not weight pairs by their overlap.
    """
    return settings | {
        "standardize": settings["standardize"] and not from_covariance,
        "min_overlap": 0 if settings["missing"] == "pairwise" else None,
        "adaptive": False,
        "log1p": False,
    }


def _add_later_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with the options that reproduce a fit from before `normalization` existed.

    Such a fit also never smoothed its daily anomalies.
    """
    if "normalization" in settings:
        return settings
    anomalies = "daily-means" if settings["anomalies"] == "daily" else settings["anomalies"]
    return settings | {"normalization": "none", "anomalies": anomalies}


def migrate_settings(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of `Settings` from a finished result's root attributes, in the current format."""
    settings = _add_later_settings(attributes["settings"])
    if attributes["version"] == 1:
        return _upgrade_version_1_settings(settings, attributes["from_covariance"])
    return settings


def get_scalar_coordinates(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the stored scalar coordinates or, in a store without them, the level that `select` chose."""
    if "scalars" in attributes:
        return dict(attributes["scalars"])
    scalars = {}
    for name, choice in attributes.get("reading", {}).get("select", {}).items():
        if get_canonical_name(name) in ("level", "depth", "height") and name not in attributes["coordinates"]:
            with suppress(ValueError):
                scalars[name] = float(choice)
    return scalars


def migrate_identity(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the values that a fit must match to resume this store, in the current format, or {} if none."""
    identity = attributes.get("identity", {})
    if identity and attributes["version"] == 1:
        identity = _upgrade_version_1_settings(identity, identity["covariance"])
    return identity and {"weighting": "auto"} | _add_later_settings(identity)
